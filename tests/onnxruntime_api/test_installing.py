import subprocess
import sys

import pytest

from fusewright.onnxruntime.transformers.io_binding_helper import TypeHelper

IMPORTS = """
import importlib.metadata, importlib.util
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
assert importlib.util.find_spec("onnxruntime")
assert importlib.util.find_spec("onnxruntime.transformers.io_binding_helper")
assert importlib.metadata.version("onnxruntime") and _pybind_state.get_available_providers()
print(InferenceSession.__module__, InvalidArgument.__module__)
"""
PRINTED = "fusewright.onnxruntime.session fusewright.onnxruntime.errors\n"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "from onnxruntime import quantization; assert quantization.__name__ == 'onnxruntime.quantization'"),
        ("import sys; sys.path = [folder for folder in sys.path if 'site-packages' not in folder]", ""),
    ],
    ids=["beside the real one", "alone"],
)
def test_install_takes_the_names(before, after):
    script = f"import fusewright.onnxruntime\n{before}\nfusewright.onnxruntime.install()\n{IMPORTS}\n{after}"
    assert python("-c", script, check=True).stdout == PRINTED


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_exec_reaches_child_processes(program, tmp_path):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {IMPORTS!r}])"
    (tmp_path / "program.py").write_text(f"{child}\n{IMPORTS}\nprint(sys.argv[1:]); sys.exit(7)")
    done = python("-m", "fusewright.cli", "exec", *program, "--help", "-m", "x", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, PRINTED * 2 + "['--help', '-m', 'x']\n")


def test_the_type_helper_agrees():
    from onnxruntime.transformers.io_binding_helper import TypeHelper as theirs

    for element in ("float", "float16", "double", "int64", "int32", "uint8", "bool"):
        name = f"tensor({element})"
        assert TypeHelper.ort_type_to_torch_type(name) == theirs.ort_type_to_torch_type(name)
        assert TypeHelper.ort_type_to_numpy_type(name)(1).dtype == theirs.ort_type_to_numpy_type(name)
