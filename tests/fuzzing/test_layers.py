"""Random layers in checked mode, each element judged against float64.

FUSEWRIGHT_SEEDS=0:500 pytest tests/fuzzing/test_layers.py
python -m fuzzing.test_layers MINUTES [FIRST_SEED]      # from tests/; by default on fresh seeds
"""

import os
import sys
import time

import numpy as np
import pytest
from fuzzing import blockwise_layers, layers, movement_layers, quantised_layers, selection_layers, tree_layers
from fuzzing.estimates import Estimate
from fuzzing.layers import pick
from machines import MACHINES

import fusewright as fw
from fusewright.codegen.checked import checking
from fusewright.machine.variants import VARIANTS, counting, overriding
from fusewright.targets.cpu import compile_for

SEEDS = range(*map(int, os.environ.get("FUSEWRIGHT_SEEDS", "0:40").split(":")))
FAMILIES = (
    layers.FAMILIES
    + movement_layers.FAMILIES
    + quantised_layers.FAMILIES
    + blockwise_layers.FAMILIES
    + selection_layers.FAMILIES
    + tree_layers.FAMILIES
)


def run_case(seed, notes):
    """`notes` gets a description of the case."""
    random = np.random.default_rng(seed)
    case, machine, threads = pick(random, *FAMILIES)(random), pick(random, *MACHINES), pick(random, 1, 2, 2, 3, 16)
    usual = {name: size for name, (_, size) in case.sizes.items()}

    def unusual(names):
        return {
            name: pick(random, *[case.sizes[name][0] + more for more in (0, 1, 2)], usual[name] + 3) for name in names
        }

    open_names = [name for name in usual if random.integers(4)] if random.integers(2) else []
    usual |= unusual(usual) if not random.integers(8) else {}
    runs = [usual, *(usual | unusual(open_names) for _ in range(2 * bool(open_names)))]
    fixed = {name: size for name, size in usual.items() if name not in open_names}
    # A generator of its own keeps a seed's case the same when a variant is added.
    draws = {name: np.random.default_rng([seed, *name.encode()]).random() for name in VARIANTS if seed % 3}
    forced, avoided = [name for name in draws if draws[name] < 0.3], [name for name in draws if draws[name] > 0.85]
    notes += [case.layer.text, f"{case.shapes} with {open_names} open, on {machine} with {threads} threads"]
    inputs = [
        fw.ops.input(f"x{number}", [fixed.get(size, size) for size in shape], case.dtype)
        for number, shape in enumerate(case.shapes)
    ]
    graph = fw.Graph(inputs, case.layer.build(*inputs))
    with checking(), overriding(forced, avoided), np.errstate(all="ignore"):
        model = compile_for(MACHINES[machine], fw.optimize(graph) if random.integers(4) else graph, threads=threads)
        for sizes in runs:
            for _ in range(2):
                arrays = [case.sample(random, [sizes.get(size, size) for size in shape]) for shape in case.shapes]
                notes[2:] = [str(sizes)]
                case.layer.estimate(*map(Estimate.of, arrays)).judge(model(*arrays))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layer(seed):
    notes = []
    try:
        run_case(seed, notes)
    finally:
        print(*notes, sep="\n")


def fuzz(minutes, first):
    end, findings, seed = time.monotonic() + 60 * minutes, 0, first
    with counting() as counts:
        while time.monotonic() < end:
            print(seed, end="\r", file=sys.stderr)  # To know which one it was, if the process dies.
            try:
                run_case(seed, notes := [])
            except Exception as problem:
                findings += 1
                print(f"seed {seed}: {problem!r}", *notes, sep="\n    ", flush=True)
            seed += 1
    print(f"seeds {first} to {seed - 1}: {findings} findings. Variants not reached: {sorted({*VARIANTS} - {*counts})}")
    return findings


if __name__ == "__main__":
    sys.exit(fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else int(time.time()) * 1000) > 0)
