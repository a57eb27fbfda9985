"""Reading TFLite models. Integer results equal TFLite Micro's bit for bit.

Importing a module of converters adds them to the table in conversion.py.
"""

from fusewright.frontends.tflite import (
    activations,
    arithmetic,
    complex_numbers,
    control,
    detection,
    layers,
    mediapipe,
    movement,
    randomness,
    recurrent,
    softmax,
    streaming,
)
from fusewright.frontends.tflite.reader import list_nodes, read
