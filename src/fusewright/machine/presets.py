"""Named platforms and processors, for code that is compiled here and run elsewhere."""

from __future__ import annotations

from dataclasses import replace

from fusewright.errors import Error
from fusewright.machine.description import Machine
from fusewright.machine.detection import can_run, described, host
from fusewright.machine.features import ARM_FEATURES, X86_FEATURES

PLATFORMS = {
    "linux-x86_64": ("x86_64-unknown-linux-gnu", "x86-64-v3"),
    "linux-arm64": ("aarch64-unknown-linux-gnu", "armv8.2-a"),
    "macos-arm64": ("arm64-apple-macosx12.0.0", "apple-m1"),
    "windows-x86_64": ("x86_64-pc-windows-gnu", "x86-64-v3"),
}
"""LLVM's triple for each, and the processor to assume."""

_V2 = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_DOT_PRODUCTS = ("neon", "lse", "dotprod")
X86_PROCESSORS = {
    **dict.fromkeys(["znver5", "znver4", "sapphirerapids", "icelake-server"], (*_V4, "avx512vnni", "avx512vbmi")),
    "cascadelake": (*_V4, "avx512vnni"),
    **dict.fromkeys(["skylake-avx512", "x86-64-v4"], _V4),
    "alderlake": (*_V3, "avxvnni"),
    **dict.fromkeys(["znver3", "znver2", "skylake", "haswell", "x86-64-v3"], _V3),
    "x86-64-v2": _V2,
    "x86-64": ("sse2",),
}
ARM_PROCESSORS = {
    **dict.fromkeys(["apple-m2", "neoverse-v2", "neoverse-v1"], (*_DOT_PRODUCTS, "i8mm")),
    **dict.fromkeys(["apple-m1", "neoverse-n1", "cortex-a76", "armv8.2-a"], _DOT_PRODUCTS),
    **dict.fromkeys(["cortex-a72", "cortex-a53", "armv8-a"], ("neon",)),
}
"""The features of each, the most capable first."""


def processors_of(triple: str) -> dict[str, tuple[str, ...]]:
    return X86_PROCESSORS if triple.startswith("x86") else ARM_PROCESSORS


def named_processor(cpu: str, triple: str) -> Machine:
    if cpu not in (choices := processors_of(triple)):
        raise Error(f"there is no cpu {cpu!r} for this platform; choose from {', '.join(choices)}")
    return described(triple, "generic" if cpu.startswith("armv") else cpu, choices[cpu])


def runnable_processors() -> list[Machine]:
    """The named processors whose code this process can run, the most capable first."""
    triple = host().triple
    return list(filter(can_run, (named_processor(cpu, triple) for cpu in processors_of(triple))))


def this_platform() -> str:
    triple = host().triple
    system = "windows" if "windows" in triple else "macos" if "apple" in triple else "linux"
    return f"{system}-{'x86_64' if triple.startswith('x86') else 'arm64'}"


def export_machine(platform: str, cpu: str | None) -> Machine:
    """`cpu` defaults to "native" on this machine's own platform. Only features that code can test for are kept."""
    if platform not in PLATFORMS:
        raise Error(f"there is no platform {platform!r}; choose from {', '.join(PLATFORMS)}")
    (triple, usual), here = PLATFORMS[platform], host()
    cpu = cpu or ("native" if platform == this_platform() else usual)
    if cpu != "native" or processors_of(triple) is not processors_of(here.triple):
        return named_processor(cpu, triple)
    features = ",".join(f"+{name}" for name in (*X86_FEATURES, *ARM_FEATURES) if here.has(name))
    return replace(here, triple=triple, features=features)
