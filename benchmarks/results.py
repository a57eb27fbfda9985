"""The races as a Markdown table and as a chart."""

import statistics

from fusewright.tools import units

ENGINES = {"fusewright": "Fusewright", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def mean_speedup(races):
    """The geometric mean, or None unless every model has a speed-up: a failure must not raise the mean."""
    speedups = [race.speedup for race in races.values()]
    return statistics.geometric_mean(speedups) if all(speedups) else None


def _table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(race, text):
    def cell(timing):
        if timing is None:
            return "not installed"
        return text(timing) if timing.seconds else "fails" if timing.error is None else "wrong"

    return [cell(race.engines.get(name)) for name in ENGINES]


def _ratio(speedup):
    return f"{speedup:.2f}x" if speedup else "none"


def markdown(races):
    def start(timing):
        return f"{timing.first_result_seconds:.2f} s" + (
            f", {units.size(timing.peak_bytes)}" if timing.peak_bytes else ""
        )

    times = [
        [name, *_cells(race, lambda timing: units.duration(timing.seconds)), _ratio(race.speedup)]
        for name, race in races.items()
    ]
    times.append(["**geometric mean**", *[""] * len(ENGINES), f"**{_ratio(mean_speedup(races))}**"])
    return "\n\n".join(
        [
            "Median time of a call. The speed-up is over the faster peer that gave right answers.",
            _table(["model", *ENGINES.values(), "speed-up"], times),
            "Time to the first result, and peak memory.",
            _table(["model", *ENGINES.values()], [[name, *_cells(race, start)] for name, race in races.items()]),
        ]
    )


def draw_chart(races, path):
    from matplotlib import figure, rc_context

    bars = sorted((race.speedup or 0, name) for name, race in races.items())
    speedups, names = zip(*bars, strict=True)
    chart = figure.Figure(figsize=(7, 1.2 + 0.27 * len(bars)), layout="constrained")
    axes = chart.subplots()
    drawn = axes.barh(names, speedups, 0.7, color=["#3b76d9" if speedup >= 1 else "#e8590c" for speedup in speedups])
    axes.bar_label(drawn, list(map(_ratio, speedups)), padding=3, fontsize=9)
    axes.axvline(1, color="#1b2029", linewidth=1, linestyle="--")
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Speed over the faster of ONNX Runtime and OpenVINO", fontsize=11, fontweight="bold")
    axes.set_xlabel(f"geometric mean {_ratio(mean_speedup(races))}; threads: {next(iter(races.values())).threads}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        chart.savefig(path, metadata={"Date": None})
