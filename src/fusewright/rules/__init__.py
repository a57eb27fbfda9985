"""Portable rewrites by subject. Their results can still be saved as standard ONNX."""

from fusewright.rules.catalogue import all_rules, load_rules
from fusewright.rules.pipeline import explain, optimize
