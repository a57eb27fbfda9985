"""The C target: one C99 file and its header, for microcontrollers."""

from fusewright.targets.mcu.building import CPUS, HUNGRY_RULES, RAM_HEAVY_RULES, emit
from fusewright.targets.mcu.emitted import EmittedModel, Port
