"""Checked mode catches each kind of faulty kernel. The other tests of kernels rely on that."""

import numpy as np
import pytest
from support import normal

import fusewright as fw
from fusewright import extend as fx
from fusewright.codegen.checked import KernelFault, checking
from fusewright.kernels.context import KERNELS
from fusewright.machine import host
from fusewright.targets.cpu import compile_for

SIZE = 40


def copy(context, count=SIZE, shift=0):
    for place in fx.vectors(count, context.machine.lanes):
        context.write(place, context.inputs[0].memory[place + shift])


def copy_twice(context):
    copy(context)
    context.write(3, context.inputs[0][(4,)])


def read_fresh_memory(context):
    copy(context, SIZE - 1)
    context.write(SIZE - 1, fx.local(np.float32, 4)[2])


def write_to_operand(context):
    copy(context)
    context.inputs[0].memory[5] = 0.0


def run(generate, array):
    @fx.primitive
    def tested(x):
        return fx.TensorType(x.dtype, x.shape)

    fx.kernel(tested, in_memory=[0])(generate)
    x = fw.ops.input("x", array.shape)
    try:
        with checking():
            return compile_for(host(), fw.Graph([x], tested(x)), threads=1)(array)
    finally:
        del KERNELS[tested]


def test_a_right_kernel_passes():
    np.testing.assert_array_equal(run(copy, normal(SIZE)), normal(SIZE))


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        (lambda context: copy(context, shift=1), "outside its buffer"),
        (lambda context: copy(context, shift=-1), "outside its buffer"),
        (lambda context: copy(context, SIZE - 1), "leaves a result unwritten"),
        (copy_twice, "changes a finished result"),
        (read_fresh_memory, "reads what was not written"),
        (write_to_operand, "writes to an operand"),
    ],
)
def test_a_faulty_kernel_is_caught(generate, message):
    with pytest.raises(KernelFault, match=message):
        run(generate, normal(SIZE))
