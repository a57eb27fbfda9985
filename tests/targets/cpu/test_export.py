import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from exported import RESET, Exported, tools
from onnx_text import parse
from stateful_models import decoder, merged_decoder, tokens
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.machine.presets import this_platform

EXAMPLE = Path(__file__).parents[3] / "examples/export"
TABLE, WEIGHTS = normal(50, 96), normal(96, 200)


def lookup(weights=WEIGHTS):
    text = """(int64[rows] ids, float[rows, 200] shift) => (y, found) {
        embedded = Gather(table, ids)
        product = MatMul(embedded, w)
        y = Add(product, shift)
        found = NonZero(ids)
    }"""
    return parse(text, table=TABLE, w=weights)


def feed_of(rows):
    return {"ids": np.arange(rows) % 50, "shift": normal(rows, 200)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    sanitised = ["-fsanitize=address"] * (sys.platform == "linux")
    return Exported(lookup(), tmp_path_factory.mktemp("export"), flags=sanitised)


@pytest.mark.parametrize("threads", [0, 1, 64])
def test_open_sizes_and_shapes_that_depend_on_data(exported, threads):
    feeds = [feed_of(rows) for rows in (3, 900, 0, 17)]
    for feed, results in zip(feeds, exported.calls(feeds, threads), strict=True):
        assert_close(results["y"], TABLE[feed["ids"]] @ WEIGHTS + feed["shift"])
        assert_close(results["found"], np.array(np.nonzero(feed["ids"])))


def test_bad_inputs_get_messages_and_leave_the_handle_usable(exported):
    good = feed_of(3)
    changes = {"ids": np.zeros((3, 1), int)}, {"shift": normal(4, 200)}, {"ids": np.array([1, -51, 2])}, {}
    rank, size, index, results = exported.calls([good | change for change in changes])
    assert rank == "the input 'ids' must be int64[rows], but its rank is 2"
    assert size == "the input 'shift' must be float32[rows, 200], but its axis 0 is 4 and not 3"
    assert "the index -51 is out of range for an axis of length 50" in index
    assert_close(results["y"], run_onnxruntime(lookup(), good)[0])


def test_only_its_own_whole_weights_open(exported, tmp_path):
    own = (exported.folder / "model.weights").read_bytes()
    fw.export(lookup(WEIGHTS * 2), tmp_path)
    cases = {
        "another export": (tmp_path / "model.weights").read_bytes(),
        "length is wrong": own[:-64],
        "cut short": own[:10],
        "checksum is wrong": own[:4000] + own[4004:4008] + own[4000:4004] + own[4008:],
        "not a weights file": b"x" * len(own),
        "cannot be read": b"",
    }
    for message, content in cases.items():
        (tmp_path / "other").write_bytes(content)
        assert message in exported.calls([], weights=tmp_path / "other")
    assert "cannot be read" in exported.calls([], weights="missing")
    assert "number of threads" in exported.calls([], threads=-1)


@pytest.mark.parametrize(
    ("platform", "cpu", "emulator", "lacking"),
    [
        ("linux-arm64", None, ["qemu-aarch64", "-cpu", "cortex-a53"], "lse"),
        ("linux-x86_64", "x86-64-v3", ["qemu-x86_64", "-cpu", "Nehalem"], "avx;"),
        ("linux-x86_64", "x86-64-v4", ["qemu-x86_64", "-cpu", "Haswell"], "avx512f"),
    ],
)
def test_a_processor_that_lacks_instructions_is_refused(platform, cpu, emulator, lacking, tmp_path):
    if this_platform() != "linux-x86_64":
        pytest.skip("needs qemu-user on x86")
    tools("linux-arm64")
    exported = Exported(lookup(), tmp_path, platform, cpu=cpu)
    exported.runner = emulator
    assert f"this processor lacks {lacking}" in exported.calls([])


def test_state_is_kept_appended_reset_and_survives_a_failure(tmp_path):
    text = """(int64[batch, new] ids, float[batch, old, 96] past, float[batch, 96] h) => (y, present, hn) {
        x = Gather(table, ids)
        present = Concat <axis = 1> (past, x)
        total = ReduceSum <keepdims = 0> (present, axes)
        hn = Sub(total, h)
        y = Tanh(hn)
    }"""
    source = parse(text, table=TABLE / 9, axes=np.array([1]))
    steps = [np.arange(2 * length).reshape(2, length) % 50 for length in (3, 1, 80, 1, 70)]
    feeds = [{"ids": ids} for ids in (*steps[:2], steps[0] + 50, *steps[2:])]
    exported = Exported(source, tmp_path, state={"past": "present", "h": "hn"})
    *results, again = exported.calls([*feeds, RESET, {"ids": steps[0][:1]}])
    assert list(exported.model.inputs) == ["ids"] and "out of range" in results.pop(2)
    past, h = np.zeros((2, 0, 96), np.float32), np.zeros((2, 96), np.float32)
    for ids, result in zip(steps, results, strict=True):
        y, past, h = run_onnxruntime(source, {"ids": ids, "past": past, "h": h})
        assert_close(result["y"], y, 1e-4)
    assert_close(again["y"], results[0]["y"][:1])


def padded_batch():
    lengths = np.array([[12], [7]])
    masks = [np.pad(np.arange(12) < lengths, [(0, 0), (0, step)], constant_values=True) for step in range(3)]
    feeds = [
        {**tokens(1 if step else 12, step, batch=2), "mask": mask.astype(np.int64)} for step, mask in enumerate(masks)
    ]
    return decoder("GroupQueryAttention"), feeds


def cross_attention():
    feeds = [{"x": normal(2, 2, count, 4, seed=count), "audio": normal(2, 2, 9, 4, seed=count)} for count in (3, 1, 2)]
    return merged_decoder(), feeds


@pytest.mark.parametrize("case", [padded_batch, cross_attention])
def test_decoders_step_as_their_sessions_do(case, tmp_path):
    source, feeds = case()
    session = fw.compile(source, state="auto", target="interpreter")
    for feed, results in zip(feeds, Exported(source, tmp_path, state="auto").calls(feeds), strict=True):
        assert_close(results["y"][:, :7], session.run(feed)["y"][:, :7])


def test_an_input_with_a_default_is_a_constant_or_the_first_state(tmp_path):
    x, scale, count = ops.input("x", [3]), ops.input("scale", ["n"]), ops.input("count", [3])
    defaults = {"scale": np.float32([1, 2]), "count": np.float32([5, 6, 7])}
    graph = fw.Graph([x, scale, count], {"y": count * ops.reduce_sum(scale), "next": count + x}, defaults=defaults)
    feed = {"x": np.ones(3, np.float32)}
    results = Exported(graph, tmp_path, state={"count": "next"}).calls([feed, feed, RESET, feed])
    assert [result["y"].tolist() for result in results] == [[15, 18, 21], [18, 21, 24], [15, 18, 21]]


def test_two_exports_link_into_one_cpp_program_and_names_stay_text(tmp_path):
    compiler, _ = tools()
    names = ["count", "x", "x_type", 'a"*/\\\n#error ??/ é', "X"]
    inputs = [ops.input(name, [2]) for name in names]
    fw.export(fw.Graph(inputs, {"": sum(inputs[1:], inputs[0])}), tmp_path, name="first")
    fw.export(fw.Graph(inputs[1:2], inputs[1] * 2), tmp_path, name="second")
    (tmp_path / "main.cpp").write_text(r"""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        int main() {
          FIRST_INPUT_X_TYPE data[] = {1, 2};
          const int64_t shape[] = {2};
          first_tensor inputs[FIRST_INPUT_COUNT], sum;
          for (first_tensor &input : inputs) input = {data, shape, 1};
          if (first_run(first_open("first.weights", 0, 0), inputs, &sum)) return 1;
          second *doubling = second_open("second.weights", 0, 0);
          second_tensor x = {sum.data, sum.shape, sum.rank};
          for (int i = 0; i < 3; i++) second_run(doubling, &x, &x);
          printf("%g %s", ((float *)x.data)[1], FIRST_INPUT_A_ERROR_NAME);
        }""")
    flags = ["-Wall", "-Wextra", "-Werror", "-trigraphs", "main.cpp", "first.o", "second.o", "-o", "main.exe"]
    subprocess.run([*compiler, *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main.exe"], cwd=tmp_path, encoding="utf-8") == f"80 {names[3]}"


def test_a_zip_map_becomes_an_array_and_a_table_of_labels(tmp_path):
    source = parse("(float[n, 2] x) => (p) { p = Softmax(x) }")
    source.graph.node.append(
        onnx.helper.make_node("ZipMap", ["p"], ["chances"], domain="ai.onnx.ml", classlabels_strings=["cat", 'd"g'])
    )
    source.graph.output[0].name = "chances"
    source.opset_import.add(domain="ai.onnx.ml", version=1)
    exported, x = Exported(source, tmp_path), normal(3, 2)
    assert_close(exported.run({"x": x})["chances"], np.exp(x) / np.exp(x).sum(1, keepdims=True))
    assert r'MODEL_OUTPUT_CHANCES_LABELS[] = {"cat", "d\042g"};' in (tmp_path / "model.h").read_text()


def test_string_labels_become_class_numbers(tmp_path):
    best = ops.input("best", ["n"], np.int64)
    label = ops.reshape(ops.gather(ops.constant(["no", "maybe", "yes"]), best), shape=(*best.shape, 1))
    exported = Exported(fw.Graph([best], {"label": label}), tmp_path)
    assert exported.run({"best": np.array([1, -1])})["label"].tolist() == [[1], [2]]
    assert exported.model.labels == {"label": ["no", "maybe", "yes"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"platform": "linux-riscv"}, "no platform 'linux-riscv'; choose from linux-x86_64"),
        ({"platform": "macos-arm64", "cpu": "haswell"}, "no cpu 'haswell' for this platform"),
        ({"name": "../up"}, "the name must be"),
        ({"name": "int"}, "the name must be"),
        ({"source": parse("(string[n] x) => (y) { [joining] y = StringConcat(x, x) }")}, "on the host.*StringConcat"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(options, message, tmp_path):
    with pytest.raises(fw.Error, match=message):
        fw.export(**{"source": lookup(), "folder": tmp_path, **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.o", "model.h", "model.weights"])
def test_only_our_own_files_are_replaced(name, tmp_path):
    x = ops.input("x", [1])
    (tmp_path / name).write_text("mine")
    with pytest.raises(fw.Error, match="not written by Fusewright"):
        fw.export(fw.Graph([x], -x), tmp_path / "new/..")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_the_example_replaces_an_earlier_export_and_runs(tmp_path):
    tools()
    fw.export(lookup(), tmp_path)
    report = subprocess.check_output([sys.executable, EXAMPLE / "build.py", tmp_path], text=True)
    assert report.splitlines()[-2:] == ["1 2 3 4 is rising", "9 5 4 0 is falling"]


def test_a_seed_gives_the_same_noise_as_in_python(tmp_path):
    model, feed = parse("(float[9] x) => (y) { y = RandomNormalLike <seed = 2.0> (x) }"), {"x": normal(9)}
    compiled = fw.compile(model)
    for results in Exported(model, tmp_path).calls([feed] * 3):
        assert_close(results["y"], compiled.run(feed)["y"])
