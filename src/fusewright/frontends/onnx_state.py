"""How an ONNX file lists its state: as JSON, in one entry of its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from fusewright.errors import GraphError
from fusewright.ir import Graph
from fusewright.ir.state import state_pairs

KEY = "fusewright.state"


def listed_state(entries: Mapping[str, str]) -> dict[str, Any]:
    """What a file's metadata adds to that of its graph: the pairs, and a streaming model's delay."""
    if KEY not in entries:
        return {}
    try:
        listed = json.loads(entries[KEY])
        pairs = dict(listed["state"])
        if not all(isinstance(name, str) for name in (*pairs, *pairs.values())):
            raise TypeError
    except (ValueError, TypeError, KeyError, RecursionError):
        raise GraphError(f"the model's metadata entry {KEY!r} is not a list of its state") from None
    return {"state": pairs, **({"delay": listed["delay"]} if "delay" in listed else {})}


def with_state_listed(entries: Mapping[str, str], graph: Graph) -> dict[str, str]:
    """The entries to save for the graph, given those of its source."""
    kept = {key: text for key, text in entries.items() if key != KEY}
    listed = {"state": state_pairs(graph), **({"delay": graph.metadata["delay"]} if "delay" in graph.metadata else {})}
    return kept if listed == {"state": {}} else {**kept, KEY: json.dumps(listed)}
