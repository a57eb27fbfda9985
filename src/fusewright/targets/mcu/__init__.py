"""The microcontroller (MCU) target: one C99 file and its header."""

from fusewright.targets.mcu.compiler import CPUS, RAM_HEAVY_RULES, emit
from fusewright.targets.mcu.emitted import EmittedModel
from fusewright.targets.mcu.header import Port
