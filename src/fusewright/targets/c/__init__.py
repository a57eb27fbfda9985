"""The C target: one C99 file and its header, for microcontrollers."""

from fusewright.targets.c.building import CPUS, emit
from fusewright.targets.c.emitted import EmittedModel, Port
