"""The ops that TensorFlow and TFLite share. Importing this package fills `SHARED` with their converters."""

from fusewright.frontends.tensorflow_common import arrays, functions, indexing, resizing
from fusewright.frontends.tensorflow_common.operators import SHARED
