"""Finding where two engines, or two models, first really differ."""

from fusewright.tools.comparison.findings import Comparison, Finding, Forgiven
from fusewright.tools.comparison.sides import REFERENCES, compare
