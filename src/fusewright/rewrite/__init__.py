"""Finding patterns in graphs and replacing them. This package knows no particular op."""

from fusewright.rewrite.bindings import Attributes, Constant, Result
from fusewright.rewrite.driver import rewrite
from fusewright.rewrite.explanation import Explanation, Firing, NearMiss
from fusewright.rewrite.matching import Match, Query, as_query, each_node, find, whole_graph
from fusewright.rewrite.patterns import ANY, Pattern, constant, either, near, optional, scalar
from fusewright.rewrite.repetition import repeated
from fusewright.rewrite.rule import Rule, need, rule
from fusewright.rewrite.search import RuleError
from fusewright.rewrite.verification import ChangedResult, verified_rewrite
