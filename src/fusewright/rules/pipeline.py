"""Applying the rules in their stages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from fusewright.errors import Error
from fusewright.evaluate.samples import sample_inputs
from fusewright.ir import Graph
from fusewright.rewrite import Explanation, Rule, rewrite, verified_rewrite
from fusewright.rules.catalogue import STAGES, TIDYING, plugin_rules, rules_in

LOWERING_PREFIX = "lower."


def optimize(
    graph: Graph,
    *,
    rules: Iterable[Rule] | Rule = (),
    skip: Iterable[str] | str = (),
    verify: bool | Mapping[str, object] = False,
    explanation: Explanation | None = None,
) -> Graph:
    """The graph after the portable rules. The argument is not changed.

    Further `rules` run before the built-in ones, on the graph as it was written, and again after them.
    `skip` names rules to leave out. `verify` runs the graph before and after, on the given inputs or on
    samples, and fails with the name of the first rule that changed a result.
    """
    if not isinstance(graph, Graph):
        raise Error(f"optimize takes a Graph, not {type(graph).__name__}; read a model with fusewright.load")
    extra = rules_in(rules, plugin_rules())
    stages = [extra, *STAGES, extra and [*extra, *TIDYING]]
    skipped = _known_names(skip, rules_in(stages))
    stages = [[rule for rule in stage if rule.name not in skipped] for stage in stages]
    if verify is False or verify is None:
        return rewrite(graph, *stages, explanation=explanation)
    feed = verify if isinstance(verify, Mapping) else sample_inputs(graph)
    return verified_rewrite(graph, *stages, feed=feed, explanation=explanation)


def explain(graph: Graph, **options: Any) -> Explanation:
    """Where each rule fires when `optimize` runs with these options, and where one nearly does."""
    explanation = Explanation()
    optimize(graph, explanation=explanation, **options)
    return explanation


def _known_names(skip: Iterable[str] | str, rules: list[Rule]) -> set[str]:
    names, known = {skip} if isinstance(skip, str) else set(skip), [rule.name for rule in rules]
    for name in names:
        if not isinstance(name, str):
            raise Error(f"skip takes the names of rules, not {name!r}")
        if name not in known and not name.startswith(LOWERING_PREFIX):
            hint = "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))
            raise Error(f"there is no rule {name!r} to skip{hint}")
    return names
