from typing import Annotated

from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.terminal import say


def compile(
    source: options.Optimising,
    cpu: Annotated[
        str | None, Option(help="Serve every machine that can run this processor's code, such as x86-64-v3.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, help="Has no effect: one entry serves any number.")] = None,
    strict: options.Strict = False,
) -> None:
    """Compile a model into the cache without running it, as in the build step of a container."""
    from fusewright.targets.cpu.cache import cache_folder

    api.fill_cache(source.model, cpu=cpu, strict=strict, **source.options())  # type: ignore[misc]
    say(f"{source.model} is compiled for {cpu or 'this processor'}, in {cache_folder()}")
