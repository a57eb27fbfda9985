import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import api, ops
from fusewright.targets.cpu import cache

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
    assert entries()[0].parent.stat().st_mode & 0o077 == 0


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


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, entries):
    (folder := tmp_path / "cache/models").mkdir(parents=True)
    folder.chmod(0o777)
    assert_close(fw.compile(write_model(tmp_path / "model.onnx"))(X), X @ normal(40, 40))
    assert not entries()
