"""ONNX's own operator tests, on each target, through the standard backend interface.

gaps/TARGET.txt lists the tests that a target fails. By default the interpreter leaves out the slow tests that spell
an op out as its function, and a compiled target runs a seeded sample. FUSEWRIGHT_ALL_OPERATORS=1 runs everything.
"""

import os
import random
import warnings
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests

from fusewright import backend

SHARES = 4
SAMPLE = 40


@pytest.fixture(scope="module")
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def gaps(target):
    """The interpreter is the reference, so its gaps are every target's."""
    files = [Path(__file__).parent / "gaps" / f"{name}.txt" for name in {"interpreter", target}]
    return [
        pattern for file in files for line in file.read_text().splitlines() if (pattern := line.split("#")[0].strip())
    ]


def plain(item):
    if isinstance(item, list):
        return list(map(plain, item))
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def assert_same(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, case)
    elif (want := np.asarray(want)).dtype.kind in "OUS":
        np.testing.assert_array_equal(got.astype(str), want.astype(str))
    elif "float" not in want.dtype.name:
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        # ONNX's runner allows bfloat16 as much. The absolute tolerance is that of float32 arithmetic near 1.
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=rtol, atol=max(case.atol, 1e-6))


@pytest.mark.parametrize("share", range(SHARES))
def test_operators(cases, target, share):
    patterns = gaps(target)
    chosen = [case for case in cases if not any(fnmatch(case.name, pattern) for pattern in patterns)]
    if not os.environ.get("FUSEWRIGHT_ALL_OPERATORS"):
        chosen = [case for case in chosen if "_expanded" not in case.name]
        chosen = chosen if target == "interpreter" else random.Random(0).sample(chosen, SAMPLE)
    failures = []
    for case in chosen[share::SHARES]:
        inputs, outputs = map(plain, map(list, case.data_sets[0]))
        try:
            assert_same(list(backend.run_model(case.model, inputs, target=target)), outputs, case)
        except Exception as problem:
            failures.append(f"{case.name}: {' '.join(str(problem).split())[:200]}")
    assert not failures, "\n".join(failures)


def test_each_gap_names_a_test(cases, target):
    assert all(any(fnmatch(case.name, pattern) for case in cases) for pattern in gaps(target))


def test_the_runner_of_onnx_drives_the_backend(cases):
    with warnings.catch_warnings(action="ignore"):
        suites = onnx.backend.test.BackendTest(backend).test_cases
    suites["OnnxBackendNodeModelTest"]("test_gemm_all_attributes_cpu").debug()
    suites["OnnxBackendSimpleModelTest"]("test_sequence_model1_cpu").debug()


def test_a_lone_node_gives_results_by_name():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    assert backend.run_node(node, [np.int32([5]), np.int32([3])])["difference"].tolist() == [2]
