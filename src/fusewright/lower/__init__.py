"""From a portable graph to steps that kernels can run: algorithms, layouts, fusion and the memory plan."""

from fusewright.lower.grouping import Step
from fusewright.lower.program import Program, lower
