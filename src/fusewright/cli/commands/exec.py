import os
import signal
import subprocess
import sys
from importlib.resources import files
from typing import Annotated

from typer import Argument

CONTEXT_SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def exec(
    arguments: Annotated[list[str], Argument(metavar="SCRIPT|-m MODULE [ARGUMENTS]", help="What to give to python.")],
) -> None:
    """Run a Python program, and its child processes, with Fusewright in place of ONNX Runtime."""
    folders = [str(files("fusewright") / "onnxruntime" / "search_path"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, *arguments]
    if os.name == "nt":  # There, exec starts another process and returns to the shell at once.
        signal.signal(signal.SIGINT, lambda *_: None)  # The program gets Ctrl-C too, and decides when to end.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
