"""Reading TFLite models. Integer results equal TFLite Micro's bit for bit."""

from fusewright.frontends.tflite import activations, arithmetic, layers, lstm, movement, softmax
from fusewright.frontends.tflite.conversion import read
