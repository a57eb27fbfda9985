"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def _scaled(number: float, units: Sequence[str], step: int) -> str:
    for unit in units:
        if abs(number) < 999.5 or unit == units[-1]:
            break
        number /= step
    return f"{number:.0f} {unit}".strip() if number >= 1000 else f"{number:.3g} {unit}".strip()


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T"), 1000)


def size(bytes: float) -> str:
    return _scaled(bytes, ("B", "kB", "MB", "GB", "TB"), 1000)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"), 1000)


def share(fraction: float) -> str:
    return f"{fraction:.1%}"


def error(fraction: float) -> str:
    return f"{fraction:.0%}" if 0.1 <= fraction < 100 else f"{fraction:.2g}"


def listed(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)


def assignments(sizes: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
