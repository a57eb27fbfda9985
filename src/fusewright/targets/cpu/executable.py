"""A compiled graph as plain data, which the cache stores and pickling sends. Loading one needs no compiler."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir import Array
from fusewright.machine import Machine
from fusewright.runtime.layout import Layout
from fusewright.targets.model import Signature


@dataclass
class Executable:
    """`objects` hold the kernels, `check_inputs` and `run_model`. `runtime` is the object file that they call."""

    signature: Signature
    machine: Machine
    objects: list[bytes]
    runtime: bytes
    weights: Array
    layout: Layout
