import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import normal, run_onnxruntime
from tflite_models import Builder
from tool_models import cnn, decoder, saved

from fusewright.tools import bench
from fusewright.tools.benchmark import Race, Timing

ROOT = Path(__file__).parents[2]
FEED = {"image": normal(2, 3, 8, 8)}
BRIEFLY = "--rounds 1 --seconds 0 --threads 1"


def test_each_engine_is_timed_and_checked(fusewright):
    status, out, _ = fusewright(f"bench cnn.onnx --engines fusewright,onnxruntime {BRIEFLY} --json")
    report = json.loads(out)
    ours, theirs = report["engines"].values()
    assert status == 0 and max(ours["error"], theirs["error"]) < 1e-5
    assert report["inputs"] == {"random": True, "types": {"image": "float32[1, 3, 8, 8]"}}
    assert report["speedup"] == theirs["seconds"] / ours["seconds"]


def test_steps_of_a_stateful_model_are_timed_and_checked(fusewright):
    line = f"bench {saved(decoder(1), 'm.onnx')} --state auto --steps 5 --engines fusewright,onnxruntime {BRIEFLY}"
    status, out, _ = fusewright(f"{line} --target interpreter")
    assert status == 0 and "as fast as" in out and "mean of 5 steps" in out
    assert "random inputs: x0 float32[1, 1, 8], attention_mask float32[1, 1]" in out


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_tflite_file_beside_litert(tmp_path, dtype):
    pytest.importorskip("ai_edge_litert")
    model = Builder(dtype)
    x, weights = model.input(2, 16), model.weights(8, 16)
    model.add("FULLY_CONNECTED", [x, weights, model.bias(8, x, weights)], model.tensor([2, 8]), "FullyConnected")
    race = bench(model.save(tmp_path), engines=["litert"], rounds=1, seconds=0, threads=1)
    assert race.engines["litert"].seconds and race.engines["litert"].error < 0.02


def test_wrong_answers_get_no_time(fusewright):
    Path("wrong.py").write_text(
        "from fusewright import ops, rewrite\nwrong = rewrite.rule(lambda x: ops.tanh(x))(lambda x: -x)\nprint('hello')"
    )
    status, out, _ = fusewright(f"bench cnn.onnx --engines fusewright --target interpreter --rules wrong.py {BRIEFLY}")
    assert status == 1 and "wrong answers in scores" in out


def test_an_engine_that_crashes_leaves_the_others_running(tmp_path):
    (tmp_path / "crash.py").write_text("import os\nos._exit(7)")
    options = {"engines": ["fusewright", "onnxruntime"], "rounds": 1, "seconds": 0, "threads": 1}
    race = bench(saved(cnn(), tmp_path / "cnn.onnx"), rule_files=[tmp_path / "crash.py"], **options)
    assert race.engines["fusewright"].problem == "crashed with status 7"
    assert race.engines["onnxruntime"].problem is None and race.speedup is None


def test_the_speedup_is_over_the_best_right_peer():
    engines = {"fusewright": Timing(2.0), "slow": Timing(9.0), "quick": Timing(5.0), "wrong": Timing(problem="wrong")}
    assert Race(1, engines).speedup == 2.5


def test_the_benchmark_command_on_a_folder_of_models(tmp_path):
    pytest.importorskip("matplotlib")
    (folder := tmp_path / "tiny").mkdir()
    saved(cnn(), folder / "model.onnx")
    np.savez(folder / "inputs.npz", **FEED)
    np.savez(folder / "expected.npz", scores=run_onnxruntime(cnn(), FEED)[0])
    command = [sys.executable, "-m", "benchmarks", "--folder", tmp_path, "--chart", tmp_path / "chart.svg"]
    table = subprocess.run([*command, *BRIEFLY.split()], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    row = next(line for line in table.splitlines() if line.startswith("| tiny |"))
    assert row.endswith("x |") and "wrong" not in row
    assert "tiny" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_the_quickstart():
    out = subprocess.run([sys.executable, ROOT / "examples/quickstart.py"], capture_output=True, text=True, check=True)
    assert float(out.stdout.split("interpreter: ")[1].split()[0]) < 1e-5
