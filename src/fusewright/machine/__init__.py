"""A processor's description and its detection."""

from fusewright.machine.description import CACHE_LINE, MEMORY_BYTES_PER_CYCLE, Machine
from fusewright.machine.detection import available_cores, baseline, host, missing_features, thread_count
