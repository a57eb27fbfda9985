"""The C target: one C99 file and its header, for microcontrollers."""

from fusewright.targets.c.building import CPUS, HUNGRY_RULES, emit
from fusewright.targets.c.emitted import EmittedModel, Port
