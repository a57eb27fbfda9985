"""The command, and the two files that it writes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from c_support import need_tools
from support import normal
from tflite_models import Builder

import fusewright as fw
from fusewright import ops
from fusewright.cli import main

PROGRAM = """
#include <string.h>
#include "first.h"
#include "second.h"
alignas(16) static unsigned char one[FIRST_ARENA_BYTES], two[SECOND_ARENA_BYTES];
int main() {
    *reinterpret_cast<FIRST_INPUT_0_TYPE *>(one + FIRST_INPUT_0_OFFSET) = 5;
    first_run(one);
    memcpy(two + SECOND_INPUT_0_OFFSET, one + FIRST_OUTPUT_0_OFFSET, FIRST_OUTPUT_0_BYTES);
    second_run(two);
    return *reinterpret_cast<int32_t *>(two + SECOND_OUTPUT_0_OFFSET);
}
"""


def command(*words):
    with pytest.raises(SystemExit) as exit:
        main(["emit-c", *map(str, words)])
    return exit.value.code


@pytest.fixture
def dense(tmp_path):
    b = Builder("int8")
    x = b.input(1, 8, scale=0.25, zero=-3)
    b.add("FULLY_CONNECTED", [x, b.weights(4, 8)], b.tensor([1, 4]), "FullyConnected")
    return b.save(tmp_path)


def test_the_command_writes_the_files_and_says_what_they_need(dense, tmp_path, capsys):
    assert command(dense, "-o", tmp_path / "out", "--max-ram", "1K", "--json") == 0
    report, header = json.loads(capsys.readouterr().out), (tmp_path / "out/model.h").read_text()
    for line in (
        f"ARENA_BYTES {report['arena_bytes']}",
        "INPUT_0_SCALE 0.25f",
        "INPUT_0_ZERO_POINT (-3)",
        "OUTPUT_0_BYTES 4",
    ):
        assert f"#define MODEL_{line}\n" in header
    assert command(dense, "-o", tmp_path / "out") == 0
    assert f"RAM:   {report['arena_bytes']} bytes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-ram 8", "Live at the peak"),
        ("--max-ram lots", "number of bytes"),
        ("--name ../a", "letter"),
        ("--cpu z80", "cortex-m4"),
    ],
)
def test_a_bad_option_writes_nothing(words, message, dense, tmp_path, capsys):
    assert command(dense, "-o", tmp_path / "out", *words.split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_file_of_the_user_is_not_replaced(dense, tmp_path):
    (tmp_path / "model.h").write_text("mine")
    with pytest.raises(fw.Error, match="was not generated"):
        fw.emit_c(dense, tmp_path)
    assert (tmp_path / "model.h").read_text() == "mine" and not (tmp_path / "model.c").exists()


def test_sizes_must_be_fixed():
    x = ops.input("x", ["batch", 3])
    with pytest.raises(fw.Error, match="'x' is float32.*--shape"):
        fw.emit_c(fw.Graph([x], x * x))
    assert fw.emit_c(fw.Graph([x], x * x), shapes={"x": (2, 3)}).outputs[0].shape == (2, 3)
    count = ops.input("count", (), np.int64)
    with pytest.raises(fw.Error, match="depend on data"):
        fw.emit_c(fw.Graph([count], ops.iota(size=ops.as_size(count))))


def test_two_models_with_odd_names_link_into_one_cpp_program(tmp_path):
    need_tools("cc", "c++")
    x = ops.input("a */ b /* ??/\n#error é\\", (), np.int32)
    for name, y in (("first", x * 3), ("second", x + 4)):
        fw.emit_c(fw.Graph([x], {x.name + "2": y}), tmp_path, name=name)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    strict = ["-Wall", "-Wextra", "-Werror", "-O2"]
    subprocess.run(["cc", "-std=c99", *strict, "-c", "first.c", "second.c"], cwd=tmp_path, check=True)
    subprocess.run(["c++", *strict, "main.cpp", "first.o", "second.o"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 19


def test_every_run_writes_the_same_bytes(tmp_path):
    x = ops.input("x", (1, 3, 9, 9))
    y = ops.relu(ops.conv(x, normal(3, 3, 3, 3), low=1, high=1))
    fw.save(fw.Graph([x], [ops.softmax(x + y), ops.max_pool(y, window=2)]), path := tmp_path / "model.onnx")
    line = [sys.executable, "-m", "fusewright.cli", "emit-c", path, "-o", tmp_path]
    subprocess.run(line, check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert (tmp_path / "model.c").read_text() == fw.emit_c(path).source


def test_macros_carry_names_and_shapes(tmp_path):
    need_tools("cc")
    odd = 'a "b"\\\n??/é'
    inputs = [
        ops.input(name, shape) for name, shape in (("image:0", (2, 3)), ("image/0", ()), ("0", (3,)), (odd, (3,)))
    ]
    emitted = fw.emit_c(fw.Graph(inputs, {"scores": sum(inputs)}), tmp_path)
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#include "model.h"
int main(void) {
    int shape[MODEL_OUTPUT_SCORES_RANK] = MODEL_OUTPUT_SCORES_SHAPE;
    model_reset(0);
    printf("%d %d %d ", shape[0], MODEL_INPUT_IMAGE_0_DIM_1, MODEL_OUTPUT_SCORES_OFFSET);
    printf("%d %d %s", MODEL_INPUT_IMAGE_0_1_INDEX, MODEL_INPUT_0_2_INDEX, MODEL_INPUT_3_NAME);
}
""")
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-pedantic", "main.c"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True).stdout.decode()
    assert printed == f"2 3 {emitted.outputs[0].offset} 1 2 {odd}"
