"""From a kernel's source to Triton's function, and on to a binary. Neither needs a GPU."""

from __future__ import annotations

import hashlib
import linecache
from functools import cache

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusewright.errors import UnsupportedError
from fusewright.targets.cuda import stand_ins
from fusewright.targets.cuda.generation import KernelSource
from fusewright.targets.cuda.kernels.context import Gpu

OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Kernels say themselves where a product and a sum round once, and subnormal numbers are kept."""

NAMES = {
    "tl": tl,
    "libdevice": libdevice,
    "cast": tl.cast,
    "dot": tl.dot,
    "gdc_wait": gdc_wait,
    "gdc_launch_dependents": gdc_launch_dependents,
}

ALIGNMENT = 16
"""In bytes, of every pointer that a kernel is given."""


@cache
def triton_function(name: str, text: str, interpreted: bool) -> triton.KernelInterface:
    # Triton reads a function's source through `inspect`.
    path = f"<fusewright {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    names = {"__name__": __name__, **NAMES, **(stand_ins.NAMES if interpreted else {})}
    exec(compile(text, path, "exec"), names)
    return triton.jit(names[name])


def compile_kernel(source: KernelSource, gpu: Gpu) -> CompiledKernel:
    """The binary is in `asm["cubin"]`. Triton cannot compile under TRITON_INTERPRET=1."""
    pointers = {
        name: "*bf16" if dtype.name == "bfloat16" else f"*{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}"
        for name, dtype in source.pointers.items()
    }
    aligned = {(position,): [["tt.divisibility", ALIGNMENT]] for position in range(len(pointers))}
    signature = pointers | dict.fromkeys(source.numbers, "i32")
    function = ASTSource(triton_function(source.name, source.text, False), signature, attrs=aligned)
    # Fused operands take shared memory too, which the choice of tiles does not foresee.
    for stages in range(source.stages, 0, -1):
        options = {**OPTIONS, "num_warps": source.warps, "num_stages": stages}
        kernel = triton.compile(function, GPUTarget("cuda", gpu.capability, 32), options)
        if kernel.metadata.shared <= gpu.shared_bytes:
            return kernel
    raise UnsupportedError(
        f"{source.name} needs {kernel.metadata.shared} bytes of shared memory, and the GPU has {gpu.shared_bytes}"
    )
