"""What all commands share: inputs, shapes, outputs, errors and printing."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, normal, run_onnxruntime
from tool_models import cnn, embedder, parsed, saved, with_unknown_op

import fusewright as fw
from fusewright.cli.options import parse_shapes

RUN = "run --target interpreter"


def test_help_lists_every_command(fusewright):
    listing = fusewright("--help").out
    for name in ("run", "bench", "show", "optimize", "profile", "compare", "extract", "quantize", "ops", "rules"):
        assert f"\n  {name} " in listing


def test_starting_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fusewright.cli", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {"onnx", "llvmlite.binding", "pygraphviz"} & {line.split()[-1] for line in log.splitlines()}


@pytest.mark.parametrize("given", ["named.npz", "unnamed.npz", "x.npy", "image=x.npy", "a=b.npy", "swapped.npy"])
def test_inputs_in_each_form(fusewright, given):
    image = normal(2, 3, 8, 8)
    np.savez_compressed("named.npz", image=image)
    np.savez("unnamed.npz", image)
    np.save("x.npy", image)
    np.save("a=b.npy", image)
    np.save("swapped.npy", np.asfortranarray(image).astype(">f4"))
    assert fusewright(f"{RUN} cnn.onnx -i {given} -o new/out.npz").status == 0
    assert_close(np.load("new/out.npz")["scores"], run_onnxruntime(cnn(), {"image": image})[0])


def test_arrays_without_names_take_the_inputs_that_are_left(fusewright):
    feed = {"ids": np.int64([[7, 9]]), "kinds": np.int64([[0, 1]]), "mask": np.int64([[1, 0]])}
    for name, array in feed.items():
        np.save(name, array)
    fusewright(f"{RUN} {saved(embedder(), 'm.onnx')} -i ids.npy -i mask.npy -i kinds=kinds.npy -o out.npz")
    assert_close(np.load("out.npz")["vectors"], run_onnxruntime(embedder(), feed)[0])


def test_awkward_names_and_dtypes_survive_the_files(fusewright):
    text = """g (bfloat16[2] x, string[1] s) => (float[2] file, string[1] t) {
        file = Cast <to = 1> (x)
        t = Identity(s)
    }"""
    saved(parsed(text), "m.onnx")
    np.savez("in.npz", x=np.array([1.5, np.inf], ml_dtypes.bfloat16), s=["é"])
    report = json.loads(fusewright(f"{RUN} m.onnx -i in.npz -o out.npz --json").out, parse_constant=pytest.fail)
    assert report["outputs"]["file"]["first"] == [1.5, "inf"]
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"file": [1.5, np.inf], "t": ["é"]}


@pytest.mark.parametrize("text", ["x=1,3,8", "x=1x3x8", "x=[1, 3, 8]", " x = (1,3,8,) ", "x=1 3 8", "x=1×3×8"])
def test_spellings_of_a_shape(text):
    assert parse_shapes([text]) == {"x": [1, 3, 8]}


def test_symbols_unknowns_and_scalars_in_shapes():
    assert parse_shapes(["in:0=batch,?,-1,max2", "s=[]"]) == {"in:0": ["batch", None, None, "max2"], "s": []}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show missing.onnx", "no file missing.onnx"),
        ("show text.npy", "text.npy"),
        (f"{RUN} odd.onnx", "Mystery"),
        (f"{RUN} cnn.onnx -i missing.npz", "cannot read missing.npz"),
        (f"{RUN} cnn.onnx -i text.npy", "text.npy is no .npy"),
        (f"{RUN} cnn.onnx -i pickled.npy", "plain arrays"),
        (f"{RUN} cnn.onnx -i cut.npz", "damaged"),
        (f"{RUN} cnn.onnx -i other.zip", "other.zip is no .npy"),
        (f"{RUN} cnn.onnx -i disguised.npz", "disguised.npz is no .npy"),
        (f"{RUN} cnn.onnx -i double.npy", "got float64"),
        (f"{RUN} cnn.onnx -i in.npz -i in.npz", "given twice"),
        (f"{RUN} cnn.onnx -i in.npz -i double.npy", "more arrays"),
        (f"{RUN} cnn.onnx -i in.npz -o ./in.npz", "also an input"),
        (f"{RUN} cnn.onnx -o out.txt", "ends in .npz"),
        (f"{RUN} cnn.onnx -o cnn.onnx/out.npz", "cannot write"),
        (f"{RUN} cnn.onnx --shape 1,3,8,8", "--shape takes"),
        (f"{RUN} cnn.onnx --shape image=1.5", "--shape takes"),
        (f"{RUN} cnn.onnx --shape image=1,3,9,9", "declares"),
        (f"{RUN} cnn.onnx --skip nonsense", "no rule 'nonsense'"),
        ("run cnn.onnx --target abacus", "no target 'abacus'"),
        ("optimize cnn.onnx -o link.onnx", "also an input"),
        ("optimize cnn.onnx out.onnx", "with -o"),
        ("optimize cnn.onnx --explain nonsense", "no rule 'nonsense'"),
        ("optimize cnn.onnx --rules missing.py", "missing.py"),
        ("extract cnn.onnx --to r1 -o cnn.onnx", "also an input"),
        ("extract cnn.onnx --to nothing -o part.onnx", "'nothing'"),
        ("compare cnn.onnx model.onnx -o .", "also an input"),
        ("compare cnn.onnx --against abacus", "abacus"),
        ("compare cnn.onnx --tolerance nan", "tolerance"),
        ("bench cnn.onnx --engines abacus", "abacus"),
        ("show cnn.onnx --profile", "report.html"),
        ("show cnn.onnx --state image", "--state takes"),
        ("show cnn.onnx --signature serve", "only to a TFLite file"),
        ("bench cnn.onnx --engines litert", "does not read .onnx"),
        (f"{RUN} cnn.onnx -i image=~nobody-has-this-name/x.npy", "cannot read"),
        ("ops Mystery", "Mystery"),
    ],
)
def test_a_users_error_is_one_message_and_changes_no_file(fusewright, line, message):
    saved(with_unknown_op(), "odd.onnx")
    saved(cnn(w1=2), "model.onnx")
    Path("link.onnx").hardlink_to("cnn.onnx")
    Path("text.npy").write_text("1, 2, 3")
    np.save("pickled.npy", np.array([{}]))
    np.save("double.npy", np.zeros((1, 3, 8, 8)))
    np.savez("in.npz", image=normal(1, 3, 8, 8))
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:300])
    for archive, member in {"other.zip": "notes.txt", "disguised.npz": "image.npy"}.items():
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(member, "text")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = fusewright(line)
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "run {}.onnx",
        "show {}.tflite",
        "bench {}.onnx",
        "compare cnn.onnx {}.onnx",
        RUN + " cnn.onnx -i {}.npz",
        RUN + " cnn.onnx -i image={}.npy",
        RUN + " cnn.onnx -o {}.npz",
        RUN + " cnn.onnx -o {}/out.npz",
        "optimize cnn.onnx -o {}.onnx",
        "optimize cnn.onnx --rules {}.py",
        "show cnn.onnx -o {}.dot",
        "emit-c cnn.onnx --shape image=1,3,8,8 -o {}",
    ],
)
def test_a_file_name_that_is_too_long_is_one_message(fusewright, line):
    status, _, err = fusewright(line.format("n" * 300))
    assert status == 2 and err.startswith("error: ") and "n" * 300 in err and "Errno" not in err


def test_a_warning_is_one_line(fusewright):
    Path("mine.py").write_text(
        "import warnings, fusewright as fw\nwarnings.warn('mind the gap')\nit = fw.rule(fw.ops.erf)(lambda node: None)"
    )
    assert fusewright("rules --rules mine.py").err == "warning: mind the gap\n"


def test_a_failure_on_random_inputs_says_so(fusewright):
    saved(parsed("g (float[7, 5] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"), "m.onnx")
    status, _, err = fusewright(f"{RUN} m.onnx")
    assert status == 2 and "Reshape_y" in err and "inputs were random" in err


@pytest.mark.parametrize("command", ["show --nodes", RUN, "compare --target interpreter", "extract -o part.onnx"])
def test_names_are_printed_as_they_are(fusewright, command):
    x = fw.ops.input("x", [2])
    fw.save(fw.Graph([x], {"[/bold][red]:smile:\x1b[2J": -x}), "m.onnx")
    assert r"[/bold][red]:smile:\x1b[2J" in fusewright(f"{command} m.onnx").out
