"""The typed graph."""

from fusewright.ir.deferred import Deferred
from fusewright.ir.dimensions import Dimension, Polynomial, Shape, Symbol, symbol, unknown
from fusewright.ir.graph import Graph, topological_order
from fusewright.ir.node import Node, Placeholder, Value, originating_from
from fusewright.ir.op import Op, composite, primitive
from fusewright.ir.rebuild import inline, map_subgraphs, rebuild, specialise, subgraphs, trace
from fusewright.ir.requirements import Requirement, broadcast_shapes, require, unify
from fusewright.ir.types import (
    HALF_FLOATS,
    STRING,
    Array,
    DType,
    OpaqueType,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    is_float,
    is_integer,
)
