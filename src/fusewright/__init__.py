"""Fusewright: a neural-network graph compiler."""

from fusewright import ops
from fusewright.api import compile, load, optimize, save
from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.targets.model import Model

__version__ = "0.1.0"
