"""Each command's own work."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, normal, run_onnxruntime
from tool_models import cnn, decoder, parsed, saved, with_unknown_op

import fusewright as fw

FEED = {"image": normal(2, 3, 8, 8)}
RULES = """
from fusewright import ops
from fusewright.rewrite import need, rule

@rule(lambda x: ops.tanh(x))
def by_sigmoid(x):
    "Tanh as a sigmoid."
    return ops.sigmoid(x * 2.0) * 2.0 - {offset}

@rule(lambda x: ops.softmax(x, axis=1))
def picky(x):
    need(x.shape[1] > 100, "there are too few classes")
"""


def test_run_describes_the_outputs(fusewright, target):
    np.savez("in.npz", **FEED)
    (want,) = run_onnxruntime(cnn(), FEED)
    scores = json.loads(fusewright(f"run cnn.onnx -i in.npz --target {target} --json").out)["outputs"]["scores"]
    assert scores["type"] == "float32[2, 5]"
    assert [scores["least"], scores["mean"], *scores["first"]] == pytest.approx([want.min(), 0.2, *want[0, :4]], 1e-4)


def test_run_makes_up_inputs(fusewright):
    out = fusewright("run cnn.onnx --shape image=3x3x8x8 --threads 1 --strict").out
    assert "float32[3, 5]" in out and "random inputs" in out


def test_show(fusewright):
    layers, nodes = fusewright("show cnn.onnx").out, fusewright("show cnn.onnx --nodes").out
    assert "float32[batch, 3, 8, 8]" in layers and "363 parameters" in layers and "batch = 1" in layers
    assert "Relu_r1" in nodes and "Relu_r1" not in layers
    np.savez("in.npz", **FEED)
    assert json.loads(fusewright("show cnn.onnx -i in.npz --json").out)["sizes"] == {"batch": 2}


def test_show_marks_unsupported_ops(fusewright):
    status, out, _ = fusewright(f"show {saved(with_unknown_op(), 'odd.onnx')}")
    assert status == 0 and "Mystery" in out and "UNSUPPORTED" in out


def test_optimize_saves_a_smaller_model_with_the_same_results(fusewright):
    model = parsed("g (float[3] x) => (float[3] y) { a = Exp(x) \n b = Exp(x) \n y = Sub(a, b) }")
    report = json.loads(fusewright(f"optimize {saved(model, 'm.onnx')} -o small.onnx --verify --json").out)
    assert (report["before"]["nodes"], report["after"]["nodes"], len(onnx.load("small.onnx").graph.node)) == (3, 2, 2)
    assert report["after"]["file_bytes"] == Path("small.onnx").stat().st_size
    assert not run_onnxruntime("small.onnx", {"x": normal(3)})[0].any()


def test_optimize_applies_and_explains_a_users_rules(fusewright):
    Path("mine.py").write_text(RULES.format(offset=1.0))
    assert "too few classes" in fusewright("optimize cnn.onnx --rules mine.py --explain -o out.onnx").out
    assert "Tanh" not in {node.op_type for node in onnx.load("out.onnx").graph.node}
    assert_close(run_onnxruntime("out.onnx", FEED)[0], run_onnxruntime(cnn(), FEED)[0])
    one = fusewright("optimize cnn.onnx --rules mine.py --explain by_sigmoid").out
    assert "Tanh_t2" in one and "too few classes" not in one
    assert "by_sigmoid" not in fusewright("optimize cnn.onnx --rules mine.py --skip picky,by_sigmoid").out
    assert json.loads(fusewright("rules --rules mine.py --json").out)["by_sigmoid"] == "Tanh as a sigmoid."


def test_verify_names_a_wrong_rule_and_saves_nothing(fusewright):
    Path("mine.py").write_text(RULES.format(offset=0.5))
    status, _, err = fusewright("optimize cnn.onnx --rules mine.py --verify -o out.onnx")
    assert status == 1 and "by_sigmoid" in err and not Path("out.onnx").exists()


def test_compare(fusewright):
    assert fusewright("compare cnn.onnx --against onnxruntime -o found").status == 0
    assert not Path("found").exists()
    status, out, _ = fusewright(f"compare cnn.onnx {saved(cnn(w2=1.01), 'other.onnx')} -o found")
    assert status == 1 and "'Conv_c2'" in out
    assert [node.op_type for node in onnx.load("found/model.onnx").graph.node] == ["Conv"]
    assert json.loads(fusewright("compare cnn.onnx other.onnx --json").out)["finding"]["nodes"] == ["Conv_c2"]


def test_compare_says_what_it_forgave_and_why(fusewright):
    for name, tiny in {"a": 2e-9, "b": 5e-9}.items():
        model = parsed(f"g (float[9] x) => (float[9] y) {{ y = Mul(x, {name}) }}", **{name: np.float32(tiny)})
        saved(model, f"{name}.onnx")
    status, out, _ = fusewright("compare a.onnx b.onnx")
    assert status == 0 and "Forgiven: 'y' is off by" in out and "rounding steps of its inputs" in out


@pytest.mark.parametrize("command", ["run", "compare", "profile --repeats 1", "optimize --verify"])
def test_a_report_on_random_inputs_says_so_with_their_shapes(fusewright, command):
    assert "random inputs: image float32[1, 3, 8, 8]" in fusewright(f"{command} cnn.onnx --seed 1").out
    np.savez("in.npz", **FEED)
    report = json.loads(fusewright(f"{command} cnn.onnx -i in.npz --json").out)
    assert report["inputs"] == {"random": False, "types": {"image": "float32[2, 3, 8, 8]"}}


@pytest.mark.parametrize("output", ["", "-o out.onnx"])
def test_optimize_counts_nodes_as_the_files_have_them(fusewright, output):
    fusewright("optimize cnn.onnx -o out.onnx")
    report = json.loads(fusewright(f"optimize cnn.onnx {output} --json").out)
    for stage, file in {"before": "cnn.onnx", "after": "out.onnx"}.items():
        assert report[stage]["ops"] == Counter(node.op_type for node in onnx.load(file).graph.node)


@pytest.mark.parametrize("state", ["auto", "past_0_key=present_0_key,past_0_value=present_0_value"])
def test_state(fusewright, state):
    line = f"{saved(decoder(1), 'm.onnx')} --state {state}"
    assert list(json.loads(fusewright(f"run {line} --target interpreter --json").out)["outputs"]) == ["x1"]
    assert fusewright(f"compare {line} --target interpreter --against onnxruntime").status == 0
    assert fusewright(f"optimize {line} -o kept.onnx").status == 0
    assert "past_0_key ← present_0_key" in fusewright("show kept.onnx").out
    assert "←" not in fusewright("show kept.onnx --state none").out


def test_extract(fusewright):
    assert fusewright(["extract", "cnn.onnx", "--from", "c2", "--to", "t2, flat", "-o", "part.onnx"]).status == 0
    c2 = normal(2, 6, 6, 6)
    t2, flat = run_onnxruntime("part.onnx", {"c2": c2})
    assert_close(t2, np.tanh(c2))
    assert_close(flat, np.tanh(c2).mean((2, 3)))


def test_profile_covers_the_source_nodes_and_writes_a_trace(fusewright):
    report = json.loads(fusewright("profile cnn.onnx --repeats 2 -o trace.json --json").out)
    (first,) = [kernel for kernel in report["kernels"] if "Relu_r1" in kernel["nodes"]]
    assert "Conv_c1" in first["nodes"] and first["operations"] >= 2 * 27 * 256
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [kernel["kind"] for kernel in report["kernels"]]
    assert len(fusewright("profile cnn.onnx --repeats 1 --top 2").out.splitlines()) == 7


@pytest.mark.parametrize(("batch", "shape", "count"), [("batch", (6,), 1), (1, (6,), 6), (2, (3, 2), 3)])
def test_quantize_takes_samples_along_either_axis(fusewright, batch, shape, count):
    np.save("samples.npy", normal(*shape, 3, 8, 8))
    line = f"quantize cnn.onnx -i samples.npy --shape image={batch},3,8,8 -o int8.onnx --json"
    report = json.loads(fusewright(line).out)
    assert report["samples"] == count and any(layer["quantised"] for layer in report["layers"])
    assert "DequantizeLinear" in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    feed = {"image": normal(*shape, 3, 8, 8).reshape(6, 3, 8, 8)[: 2 if batch == 2 else 1]}
    assert_close(run_onnxruntime("int8.onnx", feed)[0], run_onnxruntime(cnn(), feed)[0], tolerance=0.03)


def test_quantize_needs_no_samples(fusewright):
    x = fw.ops.input("x", [2, 64])
    fw.save(fw.Graph([x], x @ normal(64, 64)), "dense.onnx")
    assert "4 bits, blocks of 32" in fusewright("quantize dense.onnx --bits 4 -o small.onnx").out
    assert fw.ops.block_matmul in {node.op for node in fw.load("small.onnx").nodes}


def test_ops(fusewright):
    support = json.loads(fusewright("ops --json").out)
    assert (support["Conv"]["cpu"], support["StringNormalizer"]["cpu"]) == ("compiled", "on the host")
    assert "ConvTranspose" in fusewright("ops conv").out


def test_the_documented_example_runs(fusewright):
    pytest.importorskip("pygraphviz")
    page = (Path(__file__).parents[2] / "docs/inspecting.md").read_text(encoding="utf-8")
    saved(cnn(), "model.onnx")
    exec(page.split("```python")[1].split("```")[0], names := {})
    assert names["result"].agrees and list(names["head"].outputs) == ["logits"]
