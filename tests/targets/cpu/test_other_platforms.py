"""Exports for the other platforms: run under qemu-user and Wine, and for macOS linked with LLVM's Mach-O linker."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import random_steps  # noqa: F401 (it fills the table of steps)
from exported import Exported, tools
from machines import integers
from onnx_text import assert_like_onnxruntime, parse
from random_graphs import RandomGraph
from support import assert_close, normal, run_onnxruntime

import fusewright as fw

TARGETS = {
    "cortex-a53": "linux-arm64",
    "neoverse-n1": "linux-arm64",
    "neoverse-v1": "linux-arm64",
    "x86-64-v3": "windows-x86_64",
}
LIBSYSTEM = {
    *("mmap", "munmap", "open", "lseek", "close", "memcpy", "memcmp", "memset", "bzero", "clock_gettime"),
    *("pthread_create", "pthread_join", "sysctlbyname", "dispatch_release"),
    *("dispatch_semaphore_create", "dispatch_semaphore_wait", "dispatch_semaphore_signal"),
}


def run_emulated(model, feed, cpu, folder):
    exported = Exported(model, folder, TARGETS[cpu], cpu=cpu)
    if cpu == "cortex-a53" and exported.runner:
        exported.runner = [*exported.runner[:-1], cpu]
    return list(exported.run(feed).values())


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


KINDS = convolutions, transformer, recurrent, quantised, conversions


@pytest.mark.parametrize("build", KINDS)
def test_each_kind_of_kernel_in_this_process(build):
    """For the Python of each platform, where it tests the detection of the processor and the linker too."""
    assert_like_onnxruntime(*build(), target="cpu")


@pytest.mark.parametrize(
    ("build", "processor"),
    [
        *((build, "cortex-a53") for build in KINDS),
        *((quantised, "neoverse-n1"), (quantised, "neoverse-v1"), (transformer, "neoverse-v1")),
        *((convolutions, "x86-64-v3"), (conversions, "x86-64-v3")),
    ],
)
def test_each_kind_of_kernel(build, processor, tmp_path):
    model, feed = build()
    for got, want in zip(run_emulated(model, feed, processor, tmp_path), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs(seed, tmp_path):
    tools("linux-arm64")
    case = RandomGraph(seed)
    for got, want in zip(
        run_emulated(case.model, case.feeds[1], "cortex-a53", tmp_path), case.expected[1], strict=True
    ):
        assert_close(got, want, 2e-4)


def test_windows_opens_a_path_in_utf8(tmp_path):
    compiler, runner = tools("windows-x86_64")
    fw.export(quantised()[0], tmp_path / "é 模", "windows-x86_64")
    program = '#include "model.h"\nint main(void) { return !model_open("é 模/model.weights", 1, 0); }'
    (tmp_path / "é 模/main.c").write_text(program, "utf-8")
    subprocess.run([*compiler, "main.c", "model.o", "-o", "../main.exe"], cwd=tmp_path / "é 模", check=True)
    subprocess.run([*runner, tmp_path / "main.exe"], cwd=tmp_path, env=os.environ | {"LC_ALL": "C.UTF-8"}, check=True)


@pytest.mark.skipif(not (shutil.which("lld") and shutil.which("llvm-objdump")), reason="needs lld and llvm")
def test_a_macos_object_links_needs_only_the_system_library_and_leaves_x18_alone(tmp_path):
    fw.export(transformer()[0], tmp_path, "macos-arm64")
    system = ["-arch", "arm64", "-platform_version", "macos", "12.0", "12.0", "-undefined", "dynamic_lookup"]
    subprocess.run(
        ["lld", "-flavor", "darwin", *system, "-dylib", "model.o", "-o", "model.dylib"], cwd=tmp_path, check=True
    )
    listing = subprocess.check_output(["llvm-objdump", "-dt", tmp_path / "model.o"], text=True)
    undefined = set(re.findall(r"\*UND\* _(\w+)", listing))
    assert undefined <= LIBSYSTEM and "_model_open" in listing and not re.search(r"\b[xw]18\b", listing)
