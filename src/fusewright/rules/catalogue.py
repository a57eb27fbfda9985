"""Which rules there are: built in, from installed packages, and from a user's file."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from fusewright.errors import Error
from fusewright.rewrite import Rule
from fusewright.rules import (
    activations,
    affine,
    algebra,
    attention,
    folding,
    lookups,
    movement,
    normalisation,
    products,
    recurrence,
    sinking,
    windows,
)

ENTRY_POINT_GROUP = "fusewright.rules"


def rules_in(*sources: object) -> list[Rule]:
    """The rules among these rules, lists and modules. A module gives its `RULES`, or else each rule that it names."""
    found: list[Rule] = []
    for source in sources:
        if isinstance(source, Rule):
            found.append(source)
        elif isinstance(source, ModuleType):
            named = [item for item in vars(source).values() if isinstance(item, Rule)]
            found += rules_in(getattr(source, "RULES", named))
        elif isinstance(source, Iterable) and not isinstance(source, (str, bytes)):
            found += rules_in(*source)
        else:
            raise Error(f"{source!r} is not a rule; make one with the decorator `fusewright.rule`")
    return list(dict.fromkeys(found))


TIDYING = rules_in(folding.merge_equal_nodes, folding.fold_constants, folding.take_known_branch, movement, algebra)
"""These keep the graph in one canonical form, so they run in nearly every stage."""

SIMPLIFYING = rules_in(TIDYING, folding.fold_constant_products)

STAGES = [
    # Before folding, which would make its own copy of the weights for each of several equal nodes.
    [folding.merge_equal_nodes],
    TIDYING,
    # Before any rule that takes the matrix products of a cell apart.
    rules_in(recurrence.RULES),
    rules_in(TIDYING, recurrence.LAYER_RULES),
    # Before constants are folded into weights, which would hide parts of these patterns.
    rules_in(SIMPLIFYING, activations, normalisation, attention),
    rules_in(SIMPLIFYING, affine, windows, lookups, products.multiply_without_flattening, sinking),
    # Once each layer has its final weights.
    rules_in(SIMPLIFYING, folding.fold_small_broadcasts, products.merge_sibling_matmuls),
]

# A graph that lacks what a rule tidies or folds has missed nothing. One that nearly spells an op probably has.
for built_in in rules_in(STAGES):
    built_in.reports_mismatches = built_in.name.startswith("recognise_")


def plugin_rules() -> list[Rule]:
    """The rules that installed packages offer. Loading them also runs those packages' definitions of ops."""
    found = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            found += rules_in(entry.load())
        except Exception as problem:
            raise Error(f"the plug-in {entry.name!r} ({entry.value}) could not be loaded: {problem}") from problem
    return found


def all_rules() -> list[Rule]:
    """Every rule that `optimize` applies by itself."""
    return rules_in(plugin_rules(), STAGES)


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Run a Python file, and return its rules."""
    path = Path(path)
    specification = importlib.util.spec_from_file_location(f"fusewright_rules_{path.stem}", path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise Error(f"there is no Python file {str(path)!r} to take rules from")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
    except Exception as problem:
        raise Error(f"the rules in {str(path)!r} could not be loaded: {type(problem).__name__}: {problem}") from problem
    if not (rules := rules_in(module)):
        raise Error(f"{str(path)!r} defines no rule; make one with the decorator `fusewright.rule`")
    return rules
