import re
from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.outputs import writes_folder
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.errors import Error
from fusewright.ir.dimensions import round_up

UNITS = {"": 1, "k": 2**10, "m": 2**20}


def _parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,18}) ?(?:([km])i?)?b?", text.lower())):
        raise Error(f"--max-ram takes a number of bytes, as in 24576 or 24K, not {text!r}")
    return int(found[1]) * UNITS[found[2] or ""]


@writes_folder("{name}.c", "{name}.h")
def emit_c(
    source: options.Optimising,
    output: Annotated[Path | None, Option("-o", "--output", help="Write NAME.c and NAME.h in this folder.")] = None,
    name: Annotated[str, Option(help="The name of the files, and the prefix of their symbols.")] = "model",
    cpu: Annotated[str, Option(help="generic or cortex-m4.")] = "generic",
    max_ram: Annotated[str | None, Option(metavar="BYTES", help="Fail if the arena is larger: 24576 or 24K.")] = None,
    float_io: Annotated[
        bool, Option("--float-io", help="Keep a quantised ONNX model's float inputs and outputs.")
    ] = False,
    outputs: Annotated[
        list[str] | None, Option(metavar="NAME", help="A value to return. Repeatable, or with commas.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a model as plain C, and print the RAM and flash that it needs."""
    limit = _parse_bytes(max_ram)
    settings = source.options()
    graph = api.load(
        source.model,
        shapes=settings["shapes"],
        signature=source.signature,
        state=settings["state"],
        outputs=options.split_names(outputs) or None,
    )
    emitted = api.emit_c(
        graph,
        output,
        name=name,
        cpu=cpu,
        max_ram=limit,
        float_io=float_io,
        optimize=settings["optimize"],
        rules=settings["rules"],
        skip=settings["skip"],
    )
    if json:
        return print_json(emitted)
    rows = [
        [f"{role} {number}", port.name, f"{port.dtype.name}{list(port.shape)}", str(port.offset)]
        + (["", ""] if port.scale is None else [f"{port.scale:.8g}", str(port.zero_point)])
        for role, ports in (("input", emitted.inputs), ("output", emitted.outputs), ("state", emitted.state))
        for number, port in enumerate(ports)
    ]
    print_rows(["", "name", "type", "offset", "scale", "zero point"], rows, ["offset", "scale", "zero point"])
    say(f"\nRAM:   {emitted.arena_bytes:,} bytes of arena, which holds the inputs, the outputs and all scratch memory")
    code = round_up(emitted.estimated_code_bytes, 1000)
    say(f"Flash: {emitted.constant_bytes:,} bytes of constants, and about {code:,} of code")
    if emitted.state:
        say(f"The arena holds state: call {name}_reset once before the first {name}_run, and to start again.")
    say(f"Wrote {output / name}.c and {output / name}.h" if output else "Nothing was written; name a folder with -o.")
