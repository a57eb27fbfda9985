"""No command replaces a file that it reads, under whatever name."""

import importlib
import inspect
import os
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal, symlink
from tool_models import cnn, saved

from fusewright.cli import commands

RUN = "run --target interpreter"
RULES = "from fusewright import ops, rule\nsame = rule(lambda x: ops.erf(x))(lambda x: x)"


def with_external_data(name, location, model=None):
    onnx.save(model or cnn(), name, save_as_external_data=True, location=location, size_threshold=0)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(fusewright, line):
    before = contents()
    status, _, err = fusewright(line)
    assert status == 2 and "also an input" in err and contents() == before


@pytest.mark.parametrize(
    "output",
    ["in.npz", "new/../in.npz", "a/b/../../in.npz", "here/in.npz", "new/../here/in.npz", "soft.npz", "hard.npz"],
)
@pytest.mark.parametrize("given", ["in.npz", "soft.npz"])
def test_other_names_of_an_input(fusewright, given, output):
    np.savez("in.npz", image=normal(1, 3, 8, 8))
    if "here" in output or "soft" in given + output:
        symlink("here", ".")
        symlink("soft.npz", "in.npz")
    os.link("in.npz", "hard.npz")
    assert_refused(fusewright, f"{RUN} cnn.onnx -i {given} -o {output}")


def test_a_name_in_another_case_is_refused_only_where_it_is_the_same_file(fusewright):
    np.savez("in.npz", image=normal(1, 3, 8, 8))
    same = Path("IN.NPZ").exists()
    assert fusewright(f"{RUN} cnn.onnx -i in.npz -o IN.NPZ").status == (2 if same else 0)
    assert list(np.load("in.npz")) == ["image"]


@pytest.mark.parametrize(
    ("line", "written"),
    [
        (f"{RUN} m.onnx -o w.npz", "w.npz"),
        ("optimize m.onnx -o w.onnx", "w.onnx"),
        ("quantize m.onnx -o w.onnx", "w.onnx"),
        ("extract m.onnx --to r1 -o w.onnx", "w.onnx"),
        ("show m.onnx -o w.html", "w.html"),
        ("profile m.onnx -o w.json", "w.json"),
        ("compare m.onnx cnn.onnx -o .", "inputs.npz"),
        ("compare cnn.onnx m.onnx -o new/..", "expected.npz"),
        ("emit-c m.onnx -o . --name w", "w.c"),
        ("emit-c m.onnx -o .", "model.h"),
    ],
)
def test_external_data(fusewright, line, written):
    with_external_data("m.onnx", written)
    assert_refused(fusewright, line)


def test_external_data_that_no_output_needs(fusewright):
    model = cnn()
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(3), "spare"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[-1], "spare.npz")
    saved(model, "m.onnx")
    assert_refused(fusewright, f"{RUN} m.onnx -o spare.npz")


def test_the_external_data_that_saving_would_remove(fusewright):
    with_external_data("out.onnx", "out.onnx.0123abcd.data")
    shutil.copy("out.onnx", "copy.onnx")
    assert_refused(fusewright, "optimize copy.onnx -o out.onnx")


def test_a_file_of_rules(fusewright):
    Path("out.onnx").write_text(RULES)
    symlink("mine.py", "out.onnx")
    assert_refused(fusewright, "optimize cnn.onnx --rules mine.py -o out.onnx")


def test_an_earlier_output_is_replaced(fusewright):
    with_external_data("m.onnx", "weights")
    Path("out.npz").write_text("old")
    assert fusewright(f"{RUN} m.onnx -o out.npz").status == 0 and list(np.load("out.npz")) == ["scores"]


def test_every_command_with_an_output_declares_what_it_writes():
    for module in pkgutil.iter_modules(commands.__path__):
        command = getattr(importlib.import_module(f"{commands.__name__}.{module.name}"), module.name)
        assert hasattr(command, "__wrapped__") == ("output" in inspect.signature(command).parameters), module.name
