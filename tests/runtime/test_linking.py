import ctypes
import mmap
import pickle
import sys

import numpy as np
import pytest
from support import assert_close

import fusewright as fw
from fusewright import ops
from fusewright.codegen.language import INDEX, call, define
from fusewright.codegen.llvm.objects import compile_module
from fusewright.machine import host
from fusewright.runtime.linking import Linked


def caller_of(name):
    return compile_module([define("caller", [INDEX], lambda x: call(name, x, result=INDEX) + 1, INDEX)], host())


def test_a_missing_symbol_is_an_error():
    with pytest.raises(fw.Error, match="could not be linked"):
        Linked([caller_of("a_function_that_nothing_defines")], ["caller"])


def test_an_imported_function_is_called():
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    doubling = prototype(lambda x: 2 * x)
    code = Linked([caller_of("doubling")], ["caller"], {"doubling": ctypes.cast(doubling, ctypes.c_void_p).value})
    assert prototype(code.addresses["caller"])(20) == 41


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_links_across_a_gap_of_several_gigabytes():
    """All but a few of the free pages above a large mapping are filled, so the next mappings lie on both sides."""
    x = ops.input("x", ["rows", 8])
    stored = pickle.dumps(fw.compile(fw.Graph([x], ops.softmax(ops.tanh(x @ np.ones((8, 16), np.float32))))))

    def address(mapping):
        return np.frombuffer(mapping, np.uint8).ctypes.data

    gap, pages = mmap.mmap(-1, 3 << 30), []
    for free_pages in range(1, 6):
        while len(pages) < 30_000 and address(page := mmap.mmap(-1, mmap.PAGESIZE)) > address(gap):
            pages.append(page)
        del pages[-free_pages:]
        assert_close(pickle.loads(stored)(np.ones((1, 8), np.float32)), np.full((1, 16), 1 / 16, np.float32))
