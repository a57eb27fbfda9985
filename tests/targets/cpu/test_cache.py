import errno
import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import api, ops
from fusewright.cli import main
from fusewright.codegen.llvm.objects import Compiler
from fusewright.machine import host
from fusewright.machine.presets import runnable_processors
from fusewright.targets.cpu import building, cache, cache_entry

X = normal(3, 40)


def write_model(path, seed=0):
    x = ops.input("x", ["batch", 40])
    fw.save(fw.Graph([x], x @ normal(40, 40, seed=seed)), path)
    return path


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache/models").iterdir())


def test_a_hit_imports_neither_onnx_nor_the_compiler(tmp_path, entries):
    fw.compile(path := write_model(tmp_path / "model.onnx"))
    script = (
        "import sys, numpy, fusewright\n"
        "result = fusewright.compile(sys.argv[1])(numpy.ones((2, 40), 'f'))\n"
        "print(result.shape, {'onnx', 'fusewright.lower'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "(2, 40) set()"
    assert os.name == "nt" or entries()[0].parent.stat().st_mode & 0o077 == 0


def test_the_key_covers_the_bytes_and_the_options(tmp_path, entries):
    path = tmp_path / "model.onnx"
    for seed in (0, 1, 0):
        assert_close(fw.compile(write_model(path, seed))(X), X @ normal(40, 40, seed=seed))
    for options in ({"shapes": {"x": (3, 40)}}, {"optimize": False}, {"skip": ["lower.fusion"]}):
        fw.compile(path, **options)
    assert len(entries()) == 5


def test_the_key_covers_external_data(tmp_path, entries):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(write_model(path)), path, save_as_external_data=True, location="weights")
    first = fw.compile(path)(X)
    (np.fromfile(tmp_path / "weights", np.float32) * 2).tofile(tmp_path / "weights")
    assert_close(fw.compile(path)(X), first * 2)


@pytest.mark.parametrize("place", [0, 9, 500, -1, "cut", "empty"])
def test_a_damaged_entry_is_rebuilt(place, tmp_path, entries, monkeypatch):
    fw.compile(path := write_model(tmp_path / "model.onnx"))
    content = bytearray(entries()[0].read_bytes())
    if isinstance(place, int):
        content[place] ^= 0x40
    entries()[0].write_bytes({"cut": content[:-100], "empty": b""}.get(place, content))
    assert_close(fw.compile(path)(X), X @ normal(40, 40))
    monkeypatch.setattr(api, "load", None)
    assert_close(fw.compile(path)(X), X @ normal(40, 40))


def test_the_cache_is_bounded(tmp_path, entries, monkeypatch):
    fw.compile(write_model(tmp_path / "model.onnx"))
    monkeypatch.setattr(cache, "LARGEST_CACHE_BYTES", entries()[0].stat().st_size * 5 // 2)
    abandoned = entries()[0].with_suffix(".partial")
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for seed in range(1, 4):
        fw.compile(write_model(tmp_path / "model.onnx", seed))
    assert len(entries()) == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permission bits")
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, entries):
    (folder := tmp_path / "cache/models").mkdir(parents=True)
    folder.chmod(0o777)
    assert_close(fw.compile(write_model(tmp_path / "model.onnx"))(X), X @ normal(40, 40))
    assert not entries()


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(building, "lower", None)


def test_one_entry_and_one_pickle_serve_any_number_of_threads(tmp_path, entries, monkeypatch):
    one = fw.compile(path := write_model(tmp_path / "model.onnx"), threads=1)
    forbid_compiling(monkeypatch)
    default, copy = fw.compile(path), pickle.loads(pickle.dumps(one))
    assert one.threads == copy.threads == 1 and len(entries()) == 1
    copy.threads = None
    assert copy.threads == default.threads
    assert_close(copy(normal(3000, 40)), normal(3000, 40) @ normal(40, 40))


def scaled(weights=X.T, name="x", batch="batch", axis=0, factor=2.0):
    x = ops.input(name, [batch, 40])
    return fw.Graph([x], ops.softmax(x @ weights * factor, axis=axis))


def test_a_graph_is_keyed_by_all_that_it_holds(entries, monkeypatch):
    changed = X.copy()
    changed[2, 39] += 1
    changes = [{}, {"weights": changed.T}, {"name": "y"}, {"batch": "n"}, {"axis": 1}, {"factor": -2.0}]
    changes.append({"weights": X.reshape(40, 3)})
    expected = [fw.compile(scaled(**change), target="interpreter")(X) for change in changes]
    for _ in range(2):
        for change, want in zip(changes, expected, strict=True):
            assert_close(fw.compile(scaled(**change))(X), want, 1e-4)
        forbid_compiling(monkeypatch)
    assert len(entries()) == len(changes)


def test_unnamed_sizes_give_the_same_key_each_time(entries):
    for _ in range(2):
        x, y = ops.input("x", [None, 40]), ops.input("y", [None, 40])
        assert_close(fw.compile(fw.Graph([x, y], x + y))(X, X[:1]), X + X[:1])
    assert len(entries()) == 1


def test_a_compile_with_rules_is_keyed_by_the_graph_that_they_produce(entries, monkeypatch):
    x, factors = ops.input("x", ["batch", 40]), [2.0]
    rule = fw.rule(lambda x: ops.tanh(x))(lambda x: x * factors[0])
    for factors[0] in (2.0, 3.0):
        assert_close(fw.compile(fw.Graph([x], ops.tanh(x)), rules=[rule])(X), X * factors[0])
    forbid_compiling(monkeypatch)
    assert_close(fw.compile(fw.Graph([x], ops.tanh(x)), rules=[rule])(X), X * 3)


def test_a_users_op_may_change_between_compiles(entries):
    x = ops.input("x", ["batch", 40])
    for factor in (2.0, 3.0):
        times = fw.ir.composite(lambda x: x * factor)  # noqa: B023
        assert_close(fw.compile(fw.Graph([x], times(x)), optimize=False)(X), X * factor)


def test_models_share_kernels_and_a_damaged_kernel_is_rebuilt(tmp_path, entries, monkeypatch):
    fw.compile(scaled())
    for file in (tmp_path / "cache/kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    fw.compile(scaled(X.T * 2))
    monkeypatch.setattr(Compiler, "submit", None)
    assert_close(fw.compile(scaled(X.T / 50))(X), fw.compile(scaled(X.T / 50), target="interpreter")(X))


def test_the_cache_can_be_turned_off(tmp_path, entries):
    assert_close(fw.compile(write_model(tmp_path / "model.onnx"), cache=False)(X), X @ normal(40, 40))
    assert not (tmp_path / "cache").exists()


def test_large_weights_are_mapped_and_outlive_their_entry(tmp_path, entries, monkeypatch):
    monkeypatch.setattr(cache_entry, "SMALLEST_MAPPED_BYTES", 1000)
    fw.compile(path := write_model(tmp_path / "model.onnx"))
    model = fw.compile(path)
    cache.evict("models", 0)
    assert not model.executable.weights.flags.writeable
    assert_close(model(X), X @ normal(40, 40))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps an entry over the weights")
@pytest.mark.parametrize("pieces_that_fit", [0, 1, 100])
def test_the_writer_maps_large_weights_and_survives_a_full_disk(pieces_that_fit, tmp_path, entries, monkeypatch):
    monkeypatch.setattr(cache_entry, "SMALLEST_MAPPED_BYTES", 1000)
    monkeypatch.setattr(cache_entry, "SMALLEST_REMAPPED_BYTES", 1000)
    monkeypatch.setattr(cache_entry, "PIECE_BYTES", 1 << 16)
    pieces, duplicate = itertools.count(), os.dup

    def failing_when_full(descriptor):
        if next(pieces) >= pieces_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")
        return duplicate(descriptor)

    x, weights = ops.input("x", [3, 40]), normal(40, 1000)
    with monkeypatch.context() as patch:
        patch.setattr(os, "dup", failing_when_full)
        model = fw.compile(fw.Graph([x], x @ weights))
    assert len(entries()) == (pieces_that_fit == 100)
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == (pieces_that_fit > 0)
    cache.evict("models", 0)
    assert_close(model(X), X @ weights)
    assert_close(pickle.loads(pickle.dumps(model))(X), X @ weights)


def command(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as ending:
        return ending.code


def test_an_entry_for_a_named_processor_serves_this_one(tmp_path, entries, monkeypatch, capsys):
    oldest = "x86-64" if host().triple.startswith("x86") else "armv8-a"
    assert not command("compile", path := write_model(tmp_path / "model.onnx"), "--cpu", oldest)
    forbid_compiling(monkeypatch)
    model = fw.compile(path.rename(tmp_path / "moved.onnx"))
    assert model.executable.machine == runnable_processors()[-1]
    assert_close(model(X), X @ normal(40, 40))
    capsys.readouterr()
    assert not command("cache", "--json") and json.loads(capsys.readouterr().out)["models"]["count"] == 1
    assert not command("cache", "clear") and not entries()


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="needs root")
def test_what_root_compiles_serves_other_users_who_may_read_the_source(tmp_path, entries, monkeypatch):
    public, private = write_model(tmp_path / "public.onnx"), write_model(tmp_path / "private.onnx", 1)
    public.chmod(0o644), private.chmod(0o600)
    assert not command("compile", public) and not command("compile", private)
    assert sorted(entry.stat().st_mode & 0o777 for entry in entries()) == [0o600, 0o644]
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    forbid_compiling(monkeypatch)
    assert_close(fw.compile(public)(X), X @ normal(40, 40))
    for entry in entries():
        entry.chmod(0o666)
    with pytest.raises(TypeError):
        fw.compile(public)


def test_compiling_ahead_says_so_if_the_cache_is_unusable(tmp_path, entries, capsys):
    (tmp_path / "cache").write_text("a file")
    assert command("compile", write_model(tmp_path / "model.onnx")) == 2
    assert "cannot be kept in the cache" in capsys.readouterr().err
