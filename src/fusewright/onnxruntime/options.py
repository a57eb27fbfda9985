"""The options of a session and of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


def ignore(*arguments: object, **options: object) -> None:
    """Fusewright keeps no log, sends no telemetry, loads no provider's libraries and plans its own memory."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclass
class Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass
class RunOptions(Options):
    """Only `terminate` has an effect: it refuses the runs that have not started."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry, get_run_config_entry = Options._add_entry, Options._get_entry


@dataclass
class SessionOptions(Options):
    """The first four fields have an effect. The others tune what Fusewright does not have."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    _fixed_sizes: dict[str, int] = field(default_factory=dict)
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    add_session_config_entry, get_session_config_entry = Options._add_entry, Options._get_entry
    add_free_dimension_override_by_denotation = ignore

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._fixed_sizes[name] = size

    def has_providers(self) -> bool:
        return False
