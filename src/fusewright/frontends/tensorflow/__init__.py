"""Reading frozen TensorFlow graphs, binary or text."""

from fusewright.frontends.tensorflow import arithmetic, layers, movement
from fusewright.frontends.tensorflow.conversion import read
