from typing import Annotated

from typer import Argument, Option

from fusewright.cli import options
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.errors import Error
from fusewright.tools.units import size


def cache(
    action: Annotated[str, Argument(help="show or clear.")] = "show",
    clear: Annotated[bool, Option("--clear", help="The same as the action clear.")] = False,
    json: options.Json = False,
) -> None:
    """Show where the compile cache is and what it holds, or clear it."""
    from fusewright.targets.cpu.cache import SUFFIXES, cache_folder, evict, files_of

    if action not in ("show", "clear"):
        raise Error(f"the action must be show or clear, not {action!r}")
    clear = clear or action == "clear"
    for kind in SUFFIXES if clear else ():
        evict(kind, 0)
    sizes = {
        kind: [status.st_size for path, status in files_of(kind) if path.suffix == SUFFIXES[kind]] for kind in SUFFIXES
    }
    if clear and (left := sum(map(len, sizes.values()))):
        raise Error(f"{left} files of {cache_folder()} could not be removed; they are in use or read-only")
    if json:
        held = {kind: {"count": len(found), "bytes": sum(found)} for kind, found in sizes.items()}
        return print_json({"folder": str(cache_folder()), **held})
    say(f"{cache_folder()}\n")
    rows = [[kind, str(len(found)), size(sum(found))] for kind, found in sizes.items()]
    print_rows(["", "count", "size"], rows, ["count", "size"])
