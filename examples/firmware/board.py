"""Builds firmware for a Cortex-M4 board, and runs it under QEMU."""

import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror"]
EMULATOR = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting", "-icount", "shift=0"]


def missing_tools():
    return [command[0] for command in (COMPILER, EMULATOR) if not shutil.which(command[0])]


def build(folder, *sources, level="-O2"):
    """Links the sources, which may include headers in `folder`, into its firmware.elf."""
    linking = ["-nostartfiles", "--specs=nano.specs", "--specs=rdimon.specs", "-T", HERE / "board.ld", "-lm"]
    command = [*COMPILER, *STRICT, level, "-I", folder, HERE / "board.c", *sources, *linking]
    subprocess.run([*command, "-o", Path(folder, "firmware.elf")], check=True)


def run(folder):
    """What the firmware prints. The files that it opens are in `folder`."""
    command = [*EMULATOR, "-kernel", "firmware.elf"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise RuntimeError(f"the firmware ended with status {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout
