"""What kernels need to know of the processor that they are written for."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    """A processor. `triple`, `processor` and `features` are LLVM's names; the rest decides tiles and splits."""

    vector_bytes: int
    registers: int
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    threaded: bool = False
    """Whether kernels share their work among threads. How many there are is up to each call."""
    triple: str = ""
    processor: str = ""
    features: str = ""

    @property
    def lanes(self) -> int:
        """The lanes of a float32 vector, which elementwise code uses for every dtype."""
        return max(self.vector_bytes // 4, 1)

    def lanes_of(self, dtype: DType) -> int:
        return max(self.vector_bytes // max(dtype.itemsize, 4), 1)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def adds_beside_multiplying(self) -> bool:
        """Whether it has been measured to do two vector additions in the cycle of two multiply-adds."""
        return self.processor == "znver5" and self.vector_bytes == 64

    @property
    def converts_halves(self) -> bool:
        """Whether one instruction converts between float16 and float32."""
        return self.has("f16c") or self.has("neon")
