"""Runs emitted C on given inputs: on this machine, or on an emulated Cortex-M4."""

import subprocess
from pathlib import Path

import numpy as np

from examples.firmware import board

HARNESS = Path(__file__).with_suffix(".c")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Host:
    """The model, built in `folder` with every warning as an error."""

    def __init__(self, emitted, folder, flags=("-O0", *SANITIZERS)):
        self.emitted, self.folder = emitted, Path(folder)
        emitted.write(folder)
        self.build(flags)
        self.reset()

    def reset(self):
        """The next run starts from the initial state."""
        self.arena = None
        (self.folder / "reset").touch()

    def build(self, flags):
        sources = [self.folder / "model.c", HARNESS, "-lm"]
        subprocess.run(
            ["cc", *board.STRICT, "-pedantic", *flags, "-I", self.folder, *sources, "-o", self.folder / "run"],
            check=True,
        )

    def execute(self):
        subprocess.run([self.folder / "run"], cwd=self.folder, check=True, timeout=300)

    def run(self, feed):
        """The outputs by name. Beside inputs and state, the arena starts as noise, which no result may depend on."""
        arena = np.random.default_rng(0).integers(0, 256, self.emitted.arena_bytes, np.uint8)
        for port in self.emitted.state if self.arena else ():
            arena[port.offset : port.offset + port.bytes] = np.frombuffer(self.arena, np.uint8, port.bytes, port.offset)
        for port in self.emitted.inputs:
            array = np.asarray(feed[port.name])
            assert (array.dtype, array.size) == (port.dtype, port.size)
            arena[port.offset : port.offset + port.bytes] = np.frombuffer(array.tobytes(), np.uint8)
        arena.tofile(self.folder / "arena.bin")
        self.execute()
        self.arena = (self.folder / "arena.bin").read_bytes()
        (self.folder / "reset").unlink(missing_ok=True)
        ports = self.emitted.outputs
        return {
            port.name: np.frombuffer(self.arena, port.dtype, port.size, port.offset).reshape(port.shape)
            for port in ports
        }


class Board(Host):
    """After a run, `instructions` and `stack_bytes` say what it took. `linked` are further sources."""

    def __init__(self, emitted, folder, flags=("-O2",), linked=()):
        self.linked = linked
        super().__init__(emitted, folder, flags)

    def build(self, flags):
        code = self.folder / "model.o"
        subprocess.run([*board.COMPILER, *board.STRICT, *flags, "-c", self.folder / "model.c", "-o", code], check=True)
        sizes = subprocess.run(["arm-none-eabi-size", code], check=True, capture_output=True, text=True).stdout
        self.flash_bytes, *writable = map(int, sizes.splitlines()[1].split()[:3])
        self.global_bytes = sum(writable)
        board.build(self.folder, code, HARNESS, *self.linked)

    def execute(self):
        self.instructions, self.stack_bytes = map(int, board.run(self.folder).split())
