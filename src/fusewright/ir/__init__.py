"""The typed graph."""

from fusewright.ir.deferred import Deferred
from fusewright.ir.dimensions import Dimension, Polynomial, Shape, Symbol, symbol, unknown
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node, Op, Placeholder, Value, composite, primitive, topological_order
from fusewright.ir.origins import originating_from
from fusewright.ir.rebuild import inline, map_subgraphs, rebuild, specialise, subgraphs, trace, with_bodies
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
