"""Every variant is reached when it is forced, and then agrees with the plain form."""

import importlib
from pathlib import Path

import pytest
from machines import MACHINES
from support import assert_close
from variant_examples import EXAMPLES

import fusewright as fw
from fusewright.codegen.checked import checking
from fusewright.machine.variants import VARIANTS, counting, overriding
from fusewright.targets.cpu import compile_for

for path in sorted(Path(__file__).parent.glob("examples_*.py")):
    importlib.import_module(f"machine.{path.stem}")


def test_every_variant_has_an_example():
    assert {name for names in EXAMPLES for name in names} == set(VARIANTS)


@pytest.mark.parametrize("machine", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("names", EXAMPLES, ids="+".join)
def test_a_variant_agrees_with_the_plain_form(names, machine):
    function, *arrays = EXAMPLES[names]()
    inputs = [fw.ops.input(f"x{number}", array.shape, array.dtype) for number, array in enumerate(arrays)]
    graph = fw.Graph(inputs, function(*inputs))

    def run(force):
        with counting() as counts, checking(), overriding(force, avoid={*VARIANTS} - {*force}):
            result = compile_for(MACHINES[machine], graph, threads=2)(*arrays)
        assert {*counts} == {*force}
        return result

    assert_close(run(names), run(()))
