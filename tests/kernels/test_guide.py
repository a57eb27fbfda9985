import re
from pathlib import Path

from fusewright.kernels.context import KERNELS


def test_the_guides_kernel_runs():
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert KERNELS.pop(names["differences"]).generate is names["subtract_neighbours"]
