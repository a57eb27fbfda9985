"""Links an exported model into a small C program, which takes its calls from a file, and runs it on any platform."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.machine.presets import this_platform

PROGRAM = Path(__file__).with_name("exported.c")
TOOLS = {
    "linux-arm64": (["aarch64-linux-gnu-gcc", "-static", "-pthread"], ["qemu-aarch64", "-cpu", "max"]),
    "windows-x86_64": (["x86_64-w64-mingw32-gcc"], ["wine"]),
    this_platform(): (["gcc", "-pthread"], []),
}
RESET = object()


def tools(platform=None):
    """The commands that link and run programs for the platform. Without them the test is skipped."""
    compiler, runner = TOOLS[platform or this_platform()]
    if missing := [command[0] for command in (compiler, runner) if command and not shutil.which(command[0])]:
        pytest.skip(f"needs {' and '.join(missing)}")
    return compiler, runner


class Exported:
    def __init__(self, source, folder, platform=None, flags=(), **options):
        compiler, self.runner = tools(platform)
        self.folder, self.model = folder, fw.export(source, folder, platform, **options)
        sizes = "".join(f"{type.dtype.itemsize}," for type in self.model.outputs.values())
        flags = ["-Wall", "-Werror", "-I.", f"-DITEM_BYTES={sizes}", *flags]
        subprocess.run([*compiler, *flags, PROGRAM, "model.o", "-lm", "-o", "main.exe"], cwd=folder, check=True)

    def calls(self, feeds, threads=2, weights="model.weights"):
        """For each feed, the outputs by name or else the message. If the model does not open, just that message."""
        with open(self.folder / "calls", "wb") as file:
            for feed in feeds:
                file.write(struct.pack("q", feed is RESET))
                for array in () if feed is RESET else map(feed.get, self.model.inputs):
                    file.write(np.int64([array.ndim, array.nbytes, *array.shape]).tobytes() + array.tobytes())
        command, environment = [*self.runner, self.folder / "main.exe", weights, str(threads)], {"WINEDEBUG": "-all"}
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, env=os.environ | environment)
        assert done.returncode in (0, 2), done.stderr
        if done.returncode:
            return done.stdout
        with open(self.folder / "results", "rb") as file:
            return [self._result(file) for feed in feeds if feed is not RESET]

    def _result(self, file):
        def numbers(count):
            return struct.unpack(f"{count}q", file.read(8 * count))

        if length := numbers(1)[0]:
            return file.read(length).decode()
        results = {}
        for name, type in self.model.outputs.items():
            rank, size = numbers(2)
            results[name] = np.ndarray(numbers(rank), type.dtype, file.read(size))
        return results

    def run(self, feed):
        return self.calls([feed])[0]
