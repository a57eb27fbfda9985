from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.outputs import writes_folder
from fusewright.cli.terminal import print_json, print_rows, say


@writes_folder("{name}.o", "{name}.h", "{name}.weights")
def export(
    source: options.ForCpu,
    output: Annotated[Path, Option("-o", "--output", help="Write NAME.o, NAME.h and NAME.weights in this folder.")],
    platform: Annotated[
        str | None, Option(help="linux-x86_64, linux-arm64, macos-arm64 or windows-x86_64. By default, this machine's.")
    ] = None,
    cpu: Annotated[str | None, Option(help="The oldest processor that must run it, such as x86-64-v3.")] = None,
    name: Annotated[str, Option(help="The name of the files, and the prefix of their symbols.")] = "model",
    json: options.Json = False,
) -> None:
    """Write a model as an object file, a header and weights, for a program that has no Python."""
    exported = api.export(source.model, output, platform, cpu, name, **source.options())  # type: ignore[misc]
    if json:
        return print_json(exported)
    rows = [
        [f"{role} {number}", port, str(type)]
        for role, ports in (("input", exported.inputs), ("output", exported.outputs))
        for number, (port, type) in enumerate(ports.items())
    ]
    print_rows(["", "name", "type"], rows)
    say(f"\nWrote {', '.join(map(str, exported.files))} for {exported.platform} ({exported.cpu})")
