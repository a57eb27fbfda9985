"""A damaged model may run, or raise a `fw.Error`. Nothing else may happen.

`FUSEWRIGHT_MUTATIONS=0:20000` runs that range of seeds. As a script, this takes such ranges, prints each fault as
it is found, and keeps the files in the current folder.
"""

import faulthandler
import mmap
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest
from guard_pages import GUARDED_AT_END, GUARDED_AT_START, guarded
from hardening import mutations

import fusewright as fw
from fusewright.evaluate.samples import sample_inputs, sample_sizes
from fusewright.ir.dimensions import substitute
from fusewright.targets.cpu.generation import runtime_library

PROCESSOR_SECONDS = 20
SPARE_MEMORY = 3 << 30
LARGEST_SAMPLE = 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit is measured from /proc")
def test_damaged_models_do_no_harm(tmp_path):
    command = [sys.executable, __file__, os.environ.get("FUSEWRIGHT_MUTATIONS", "0:100")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert report.returncode == 0, report.stdout + report.stderr
    assert "'ran'" in report.stdout and "'refused by load'" in report.stdout


def guarded_copy(array, at_start):
    if array.dtype.hasobject:
        return array
    copy = guarded(array.nbytes, array.itemsize, at_start).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def attempt(seed, families):
    """What became of one mutant. Its file stays if this raises."""
    chance = random.Random(seed)
    suffix, original, feed = chance.choice(chance.choice(families))
    (path := Path(f"{seed}{suffix}")).write_bytes(mutations.mutant(original, chance))
    at_start = chance.random() < 0.3
    runtime_library().allocator = GUARDED_AT_START if at_start else GUARDED_AT_END
    try:
        outcome = "refused by load"
        graph = fw.load(path)
        outcome = "refused by compile"
        model = fw.compile(graph)
        outcome = "refused by run"
        sizes, tensors = sample_sizes(graph), [item for item in graph.inputs if isinstance(item.type, fw.ir.TensorType)]
        if any(substitute(value.size, sizes) > LARGEST_SAMPLE for value in tensors):
            outcome = "too large to feed"
        else:
            feed = sample_inputs(graph) | {
                value.name: feed[value.name]
                for value in tensors
                if feed
                and value.name in feed
                and fw.ir.TensorType(feed[value.name].dtype, feed[value.name].shape) == value.type
            }
            for arrays in (feed, {name: mutations.damaged_array(array, chance) for name, array in feed.items()}):
                model.run({name: guarded_copy(array, at_start) for name, array in arrays.items()})
                outcome = "ran"
    except fw.Error:
        pass
    path.unlink()
    return outcome


def work(seeds, families, pipe):
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        try:
            pipe.send(attempt(seed, families))
        except Exception as problem:
            frames = traceback.extract_tb(problem.__traceback__)
            last = [frame for frame in frames if "fusewright" in frame.filename or frame is frames[0]][-1]
            pipe.send(f"fault: {type(problem).__name__} at {last.filename}:{last.lineno}: {str(problem)[:150]!r}")


def outcomes(seeds, families):
    """A worker that dies is replaced, and its death is the outcome of the seed that it was on."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(seeds):
        ours, theirs = context.Pipe()
        (worker := context.Process(target=work, args=(seeds[done:], families, theirs))).start()
        theirs.close()
        while done < len(seeds):
            done += 1
            try:
                yield ours.recv()
            except EOFError:
                worker.join()
                yield "fault: a hang" if worker.exitcode == -signal.SIGPROF else f"fault: exit status {worker.exitcode}"
                break


def load_families():
    from hardening import originals

    warnings.simplefilter("ignore")
    operators, whole = originals.operator_models(), originals.whole_models()
    fw.compile(fw.load(whole[0][1]))  # Workers then find the compiler imported.
    return [operators, operators, whole, originals.tflite_models(), originals.tensorflow_models()]


def main(ranges):
    bounds = [[int(number) for number in text.split(":")] for text in ranges]
    seeds = [seed for first, *end in bounds for seed in range(first, *end or [first + 1])]
    counts = Counter()
    for seed, outcome in zip(seeds, outcomes(seeds, load_families()), strict=True):
        counts[outcome.partition(":")[0]] += 1
        if outcome.startswith("fault"):
            print(seed, outcome, flush=True)
    print(dict(counts))
    return counts["fault"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
