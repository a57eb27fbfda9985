"""Which ONNX ops run where."""

from __future__ import annotations

WAYS = {
    "interpreter": {"native": "yes", "either": "yes", "host": "yes"},
    "cpu": {"native": "compiled", "either": "compiled or on the host", "host": "on the host"},
    "cuda": {
        "native": "compiled, but for control flow and computed sizes",
        "either": "compiled or on the host",
        "host": "on the host",
    },
}
"""For each target, what becomes of an op that is imported as primitives, as a host node, or as either."""


def op_support() -> dict[str, dict[str, str]]:
    """For each op that can be imported, how each target runs it. Outside the default domain, names are domain.Op."""
    from fusewright.frontends.onnx_import.support import supported_ops

    return {
        f"{domain}.{name}".removeprefix("."): {target: ways[kind] for target, ways in WAYS.items()}
        for (domain, name), kind in supported_ops().items()
    }
