import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/ray_scoring.py"


@pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")
def test_the_example_scores_every_row():
    report = subprocess.check_output([sys.executable, EXAMPLE, "1001"], text=True)
    assert float(re.search(r"scored 1001 rows.* is (\S+)", report)[1]) < 1e-5
