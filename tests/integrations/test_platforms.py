"""Where operating systems differ: encodings, paths, files in use, and Ctrl-C. CI also runs these under emulation."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.cli import main
from fusewright.targets.cpu import building, cache, cache_entry

X, WEIGHTS = normal(900, 40), normal(40, 40)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a model and the cache."""
    (folder := tmp_path / "mes modèles 模型").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(folder / "cache"))
    x = ops.input("x", ["batch", 40])
    fw.save(fw.Graph([x], {"résumé 一": x @ WEIGHTS}), "réseau 一.onnx")
    return folder


def command(*arguments, encoding="cp1252"):
    """The exit status, and the output in a pipe of that encoding. The default is that of Windows in the West."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
        main(list(map(str, arguments)))
    return ending.value.code, pipe.buffer.getvalue().decode(encoding)


def test_paths_and_names_outside_the_outputs_encoding(folder, monkeypatch):
    model = folder / "réseau 一.onnx"
    np.save("entrée 一.npy", X)
    status, out = command("export", model, "-o", "sortie 一")
    assert status == 0 and r"résumé \u4e00" in out and (folder / "sortie 一/model.o").exists()
    status, out = command("compile", model)
    assert status == 0 and r"mes modèles \u6a21\u578b" in out
    monkeypatch.setattr(building, "lower", None)
    assert command("run", model, "-i", "entrée 一.npy", "-o", "sortie 一/y.npz")[0] == 0
    assert_close(np.load("sortie 一/y.npz")["résumé 一"], X @ WEIGHTS)


@pytest.mark.parametrize(("encoding", "arrow"), [("ascii", "<-"), ("cp1252", "<-"), ("utf-8", "←")])
def test_symbols_have_a_plain_spelling(folder, encoding, arrow):
    h = ops.input("h", [2])
    fw.save(fw.Graph([h], {"y": -h, "hn": h + 1}), "m.onnx")
    status, out = command("show", "m.onnx", "--state", "h=hn", encoding=encoding)
    assert status == 0 and f"h {arrow} hn" in out


def test_a_cache_entry_that_is_in_use(folder, monkeypatch, capsys):
    """Windows neither removes nor replaces a file that is mapped."""
    monkeypatch.setattr(cache_entry, "SMALLEST_MAPPED_BYTES", 1000)
    fw.compile("réseau 一.onnx")
    mapped = fw.compile("réseau 一.onnx")
    if command("cache", "clear")[0]:
        assert os.name == "nt" and "in use" in capsys.readouterr().err
    with monkeypatch.context() as patch:  # As for a process that looked just before another wrote the entry.
        patch.setattr(cache.Entry, "read", lambda self: None)
        rewritten = fw.compile("réseau 一.onnx")
    for model in (mapped, rewritten, fw.compile("réseau 一.onnx")):
        assert_close(model(X), X @ WEIGHTS)
    del mapped, model
    assert command("cache", "clear")[0] == 0 and not list((folder / "cache/models").iterdir())


def test_ctrl_c_leaves_a_program_under_exec_time_to_finish(folder):
    """A terminal sends it to the command and to the program alike."""
    (folder / "program.py").write_text("""if True:
        import ctypes, os, signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0) if os.name == "nt" else os.killpg(0, signal.SIGINT)
            for _ in range(600):
                time.sleep(0.1)
        except KeyboardInterrupt:
            time.sleep(1)
            sys.exit(7)
    """)
    apart = {"creationflags": subprocess.CREATE_NEW_CONSOLE} if os.name == "nt" else {"start_new_session": True}
    assert subprocess.run([sys.executable, "-m", "fusewright.cli", "exec", "program.py"], **apart).returncode == 7
