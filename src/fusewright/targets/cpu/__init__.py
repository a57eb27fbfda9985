"""The CPU target: vector code for this processor, generated through LLVM."""

from fusewright.targets.cpu.building import build, compile_for
from fusewright.targets.cpu.measuring import peaks, profile
