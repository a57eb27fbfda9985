"""One source gives each processor its own vector instructions."""

import re

import numpy as np
import pytest
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.codegen.llvm.objects import assembly
from fusewright.lower import lower
from fusewright.lower.generation import function_of
from fusewright.machine import Machine

X86 = "x86_64-unknown-linux-gnu"
PROCESSORS = [
    (
        Machine(32, 16, triple=X86, processor="haswell", features="+avx2,+fma"),
        r"vfmadd\d+ps\s.*%ymm",
        r"vpmaddwd\s.*%ymm",
    ),
    (
        Machine(64, 32, triple=X86, processor="cascadelake", features="+avx512bw"),
        r"vfmadd\d+ps\s.*%zmm",
        r"(vpdpwssd|vpmaddwd)\s.*%zmm",
    ),
    (
        Machine(16, 32, triple="aarch64-unknown-linux-gnu", processor="neoverse-n1"),
        r"fmla\s+v\d+\.4s",
        r"(smull|smlal|mla)2?\s+v\d+\.4s",
    ),
]


@pytest.mark.parametrize(("machine", "floats", "integers"), PROCESSORS, ids=["avx2", "avx512", "neon"])
def test_products_fill_the_registers(machine, floats, integers):
    x, small = ops.input("x", (48, 256)), ops.input("x", (48, 256), np.uint8)
    products = [
        (x, x @ normal(256, 192), floats),
        (small, ops.integer_matmul(small, np.ones((256, 192), np.int8)), integers),
    ]
    for source, result, instruction in products:
        (step,) = lower(fw.Graph([source], result), machine).steps
        assert (
            len(re.findall(instruction, assembly([function_of(step, machine, "kernel")], machine))) >= machine.registers
        )
