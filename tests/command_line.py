"""A fixture that runs the command line in this process."""

from typing import NamedTuple

import pytest
from tool_models import cnn, saved

from fusewright.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def fusewright(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds cnn.onnx."""
    monkeypatch.chdir(tmp_path)
    saved(cnn(), "cnn.onnx")

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split() if isinstance(line, str) else line)
        return Outcome(exit.value.code, *capsys.readouterr())

    return run
