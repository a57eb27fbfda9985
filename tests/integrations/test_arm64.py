"""The same kernels as ARM64 code, linked with a small C program in place of Python, and run under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import random_steps  # noqa: F401 (it fills the table of steps)
from machines import integers
from onnx_text import parse
from random_graphs import RandomGraph
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright.evaluate import prepare_inputs
from fusewright.ir.dimensions import substitute
from fusewright.lower import lower
from fusewright.machine import Machine
from fusewright.targets.cpu.driver import Arguments
from fusewright.targets.cpu.executable import generate
from fusewright.targets.cpu.interface import WORDS, Mail, Word

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs the Debian packages gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
PROCESSORS = {"cortex-a53": "+neon", "neoverse-v1": "+neon,+dotprod,+i8mm,+fullfp16,+lse"}
"""The plainest ARM64, and one with the later extensions. Each is emulated as one that has no more than those."""
EMULATED = {"cortex-a53": "cortex-a53", "neoverse-v1": "max"}


def run_emulated(model, feed, processor, folder):
    machine = Machine(16, 32, 32 << 10, 256 << 10, 2, "aarch64-unknown-linux-gnu", processor, PROCESSORS[processor])
    graph = fw.optimize(fw.load(model))
    program = lower(graph, machine, frozenset())
    executable, layout = generate(graph, program, machine), Arguments(program.graph)
    arrays, sizes = prepare_inputs(program.graph, feed)
    outputs = list(program.graph.outputs.values())
    results = [np.zeros([substitute(size, sizes) for size in value.shape], value.dtype) for value in outputs]
    for number, code in enumerate(executable.objects):
        (folder / f"{number}.o").write_bytes(code)
    files = []
    for number, array in enumerate([executable.weights, *arrays, *results]):
        files.append(folder / f"{number}.bin")
        array.tofile(files[-1])
    constants = {f"WORD_{word.name}": word for word in Word} | {f"MAIL_{word.name}": word for word in Mail}
    flags = [f"-D{name}={int(number)}" for name, number in {**constants, "MAILBOX": WORDS}.items()]
    sources = [Path(__file__).with_name("without_python.c"), *folder.glob("*.o")]
    link = ["-static", "-pthread", "-lm", "-Wl,--unresolved-symbols=ignore-all", "-o", folder / "model"]
    subprocess.run([COMPILER, *flags, *sources, *link], check=True)
    words = [str(sizes[symbol]) for symbol in layout.sizes]
    subprocess.run([EMULATOR, "-cpu", EMULATED[processor], folder / "model", files[0], *words, *files[1:]], check=True)
    pairs = zip(files[1 + len(arrays) :], results, strict=True)
    return [np.fromfile(file, result.dtype).reshape(result.shape) for file, result in pairs]


def convolutions():
    text = """(float[1, 3, height, width] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first)
        b = HardSwish(a)
        c = Conv <pads = [1, 1, 1, 1]> (b, second)
        d = Conv <group = 32, strides = [2, 2]> (c, depthwise)
        y = MaxPool <kernel_shape = [2, 2]> (d)
    }"""
    weights = {"first": normal(32, 3, 3, 3), "second": normal(32, 32, 3, 3), "depthwise": normal(32, 1, 3, 3)}
    return parse(text, **weights), {"x": normal(1, 3, 30, 27)}


def transformer():
    text = """(float[2, length, 24] x) => (y) {
        a = LayerNormalization(x, scale)
        q = MatMul(a, w)
        k = Transpose <perm = [0, 2, 1]> (a)
        scores = MatMul(q, k)
        chances = Softmax(scores)
        mixed = MatMul(chances, x)
        y = Gelu(mixed)
    }"""
    return parse(text, scale=normal(24), w=normal(24, 24) / 24), {"x": normal(2, 37, 24)}


def recurrent():
    text = "(float[steps, 2, 9] x) => (y) { y = LSTM <hidden_size = 20, direction = 'bidirectional'> (x, w, r) }"
    model = parse(text.replace("'", '"'), w=normal(2, 80, 9) / 3, r=normal(2, 80, 20) / 4)
    return model, {"x": normal(7, 2, 9)}


def quantised():
    text = "(uint8[rows, 70] x) => (y) { y = MatMulInteger(x, w, zero) }"
    model = parse(text, w=integers(np.int8, 70, 45) // 2, zero=np.uint8(121))
    return model, {"x": integers(np.uint8, 13, 70)}


def conversions():
    text = """(float[n] x, int32[n] a, int32[n] b) => (half, whole, quotient, wave) {
        half = Cast <to = 10> (x)
        rounded = Round(x)
        whole = Cast <to = 3> (rounded)
        quotient = Div(a, b)
        wave = Sin(x)
    }"""
    return parse(text), {"x": normal(37) * 20, "a": integers(np.int32, 37), "b": np.arange(-37, 37, 2, np.int32)}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("build", [convolutions, transformer, recurrent, quantised, conversions])
def test_each_kind_of_kernel(build, processor, tmp_path):
    model, feed = build()
    for got, want in zip(run_emulated(model, feed, processor, tmp_path), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed, tmp_path):
    case = RandomGraph(seed)
    for got, want in zip(
        run_emulated(case.model, case.feeds[1], "cortex-a53", tmp_path), case.expected[1], strict=True
    ):
        assert_close(got, want, 2e-4)
