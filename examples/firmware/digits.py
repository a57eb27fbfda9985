"""From a trained float model to int8 firmware that classifies digits on an emulated Cortex-M4.

    python -m examples.firmware.digits FOLDER

It needs scikit-learn, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import fusewright as fw
from examples.firmware import board
from fusewright import ops

SHOWN = 20


def trained_model(pictures, labels):
    """It stands for a model of your own, which `fw.load` would read."""
    network = MLPClassifier([32], learning_rate_init=0.01, tol=1e-2, random_state=0).fit(pictures, labels)
    (first, second), (first_bias, second_bias) = network.coefs_, network.intercepts_
    x = ops.input("picture", [1, 64])
    return fw.Graph([x], {"scores": ops.relu(x @ first + first_bias) @ second + second_bias})


def main(folder):
    """Returns what the firmware printed, and the true labels."""
    pictures, labels = load_digits(return_X_y=True)
    pictures = (pictures / 16).astype(np.float32)
    model = trained_model(pictures[:-SHOWN], labels[:-SHOWN])
    quantised = fw.quantize(model, [{"picture": picture[None]} for picture in pictures[:100]], max_error=None)
    emitted = fw.emit_c(quantised, folder, name="digits", cpu="cortex-m4")
    print(f"{emitted.arena_bytes} bytes of arena, {emitted.constant_bytes} of constants")

    (port,) = emitted.inputs
    steps = np.clip(np.rint(pictures[-SHOWN:] / port.scale) + port.zero_point, -128, 127).astype(np.int8)
    rows = "".join(f"    {{{', '.join(map(str, row))}}},\n" for row in steps)
    Path(folder, "pictures.h").write_text(f"static const int8_t pictures[][64] = {{\n{rows}}};\n")
    board.build(folder, board.HERE / "main.c", Path(folder, "digits.c"))
    return board.run(folder), labels[-SHOWN:]


if __name__ == "__main__":
    if len(sys.argv) != 2 or board.missing_tools():
        sys.exit(__doc__)
    printed, labels = main(sys.argv[1])
    print(f"{printed}The true digits are", *labels)
