"""Running graphs with NumPy."""

from fusewright.evaluate.inputs import prepare_inputs
from fusewright.evaluate.interpreter import definition_of, interpret, run_graph, run_node, run_node_later
from fusewright.evaluate.precision import widen_half_floats
