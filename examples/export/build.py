"""Exports a small classifier, links it into main.c, and runs that program.

python examples/export/build.py FOLDER
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import fusewright as fw

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "exported").absolute()
series = fw.ops.input("series", ["batch", 4])
slopes = np.float32([[3, -3], [1, -1], [-1, 1], [-3, 3]])
fw.export(fw.Graph([series], {"chances": fw.ops.softmax(series @ slopes)}), folder)

source, program = Path(__file__).absolute().with_name("main.c"), folder / "classify"
subprocess.run(["gcc", "-pthread", "-I.", source, "model.o", "-lm", "-o", program], cwd=folder, check=True)
subprocess.run([program, folder / "model.weights"], check=True)
