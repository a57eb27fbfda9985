from collections import Counter
from typing import Annotated

from typer import Argument

from fusewright.cli import options
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.errors import Error
from fusewright.tools.support import op_support


def ops(
    word: Annotated[str, Argument(metavar="[WORD]", help="List only the ops whose names hold this.")] = "",
    json: options.Json = False,
) -> None:
    """List the ONNX ops, and how each target runs them."""
    support = {name: targets for name, targets in op_support().items() if word.lower() in name.lower()}
    if not support:
        raise Error(f"no supported op has {word!r} in its name")
    if json:
        return print_json(support)
    print_rows(["op", *next(iter(support.values()))], [[name, *ways.values()] for name, ways in support.items()])
    counts = Counter(ways["cpu"] for ways in support.values())
    say(f"\n{len(support)} ops. On the CPU: " + ", ".join(f"{count} {way}" for way, count in counts.most_common()))
