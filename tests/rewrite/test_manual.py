import re
from pathlib import Path


def test_the_examples_of_the_manual_hold():
    page = Path(__file__).parents[2] / "docs" / "rewriting.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples and all("assert " in example for example in examples)
    exec(compile("\n".join(examples), str(page), "exec"), {"__name__": "manual"})
