"""Reading frozen TensorFlow graphs, binary or text."""

from fusewright.frontends.tensorflow import layers
from fusewright.frontends.tensorflow.conversion import list_nodes, read
