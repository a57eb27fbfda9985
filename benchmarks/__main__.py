import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks import models, results
from fusewright.tools import bench
from fusewright.tools.files import read_arrays

CACHE = Path(__file__).parent / "cache"


def main(
    names: Annotated[list[str] | None, Argument(help="The models to time. By default, all.")] = None,
    folder: Annotated[Path, Option(help="Where the models are, or will be built: a subfolder each.")] = CACHE,
    chart: Annotated[Path | None, Option(help="Draw the speed-ups in this .svg file.")] = None,
    threads: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Do not tell the engines the inputs' shapes.")] = False,
    rounds: Annotated[int, Option(min=1, help="The turns that each engine gets.")] = 5,
    seconds: Annotated[float, Option(min=0, help="The length of a turn.")] = 0.3,
) -> None:
    """Time Fusewright beside ONNX Runtime and OpenVINO, and print Markdown tables."""
    present = sorted(path.name for path in folder.glob("*") if models.is_built(path))
    # A folder of the user's own models is timed as it stands.
    names = names or (present if present and folder != CACHE else list(models.RECIPES))
    if unknown := [name for name in names if name not in (*present, *models.RECIPES)]:
        raise typer.BadParameter(f"there is no model {unknown[0]!r}; choose from {', '.join(models.RECIPES)}")
    for name in names:
        if name not in present:
            print(f"Building {name}", file=sys.stderr)
            models.build(folder / name)
    races = {}
    for name in names:
        feed, expected = (read_arrays(folder / name / file) for file in ("inputs.npz", "expected.npz"))
        settings = {"threads": threads, "dynamic": dynamic, "rounds": rounds, "seconds": seconds}
        races[name] = race = bench(folder / name / "model.onnx", feed, expected=list(expected.values()), **settings)
        problems = [f"{engine}: {timing.problem[:150]}" for engine, timing in race.engines.items() if timing.problem]
        print(name, f"{race.speedup or 0:.2f}x", *problems, file=sys.stderr)
    print(results.markdown(races))
    if chart:
        results.draw_chart(races, chart)
    raise typer.Exit(any(race.engines["fusewright"].problem for race in races.values()))


if __name__ == "__main__":
    typer.run(main)
