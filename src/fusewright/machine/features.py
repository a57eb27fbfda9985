"""The extensions of the instruction set that portable code may use, by LLVM's names, and how to ask for each."""

from __future__ import annotations

from typing import NamedTuple

EAX, EBX, ECX, EDX = range(4)
AT_HWCAP, AT_HWCAP2 = 16, 26


class X86Feature(NamedTuple):
    """A bit of what `cpuid` gives. `saved_state` has the bits of XCR0 for the registers that the system must save."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int = 0


class ArmFeature(NamedTuple):
    """A bit of one of Linux's auxiliary values, and the name of one of macOS's settings."""

    auxiliary: int
    bit: int
    setting: str


_YMM, _ZMM = 0x06, 0xE6
X86_FEATURES = {
    "sse2": X86Feature(1, 0, EDX, 26),
    "sse3": X86Feature(1, 0, ECX, 0),
    "ssse3": X86Feature(1, 0, ECX, 9),
    "sse4.1": X86Feature(1, 0, ECX, 19),
    "sse4.2": X86Feature(1, 0, ECX, 20),
    "avx": X86Feature(1, 0, ECX, 28, _YMM),
    "fma": X86Feature(1, 0, ECX, 12, _YMM),
    "f16c": X86Feature(1, 0, ECX, 29, _YMM),
    "avx2": X86Feature(7, 0, EBX, 5, _YMM),
    "bmi": X86Feature(7, 0, EBX, 3),
    "bmi2": X86Feature(7, 0, EBX, 8),
    "avxvnni": X86Feature(7, 1, EAX, 4, _YMM),
    "avx512f": X86Feature(7, 0, EBX, 16, _ZMM),
    "avx512dq": X86Feature(7, 0, EBX, 17, _ZMM),
    "avx512bw": X86Feature(7, 0, EBX, 30, _ZMM),
    "avx512vl": X86Feature(7, 0, EBX, 31, _ZMM),
    "avx512vbmi": X86Feature(7, 0, ECX, 1, _ZMM),
    "avx512vnni": X86Feature(7, 0, ECX, 11, _ZMM),
}
ARM_FEATURES = {
    "neon": ArmFeature(AT_HWCAP, 1, "hw.optional.neon"),
    "lse": ArmFeature(AT_HWCAP, 8, "hw.optional.armv8_1_atomics"),
    "dotprod": ArmFeature(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
}
