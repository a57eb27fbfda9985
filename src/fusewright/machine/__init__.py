"""A processor's description and its detection, the cost model, and the variants that it chooses among."""

from fusewright.machine.description import CACHE_LINE, Machine
from fusewright.machine.detection import available_cores, baseline, host
