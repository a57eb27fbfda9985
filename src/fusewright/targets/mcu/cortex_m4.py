"""The intrinsics in Thumb-2 with the DSP extension.

The loops are whole functions in assembly: they need all fourteen registers and loads of several at once, which
compilers do not give them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import singledispatch

from fusewright.codegen.c import intrinsics
from fusewright.codegen.c.expressions import type_name
from fusewright.codegen.c.intrinsics import Intrinsic
from fusewright.targets.mcu.kernels.microkernel import MERGED_ADDEND, MERGED_MASK, MultiplyTile
from fusewright.targets.mcu.kernels.windows import SlideThree

INSTRUCTIONS = {
    intrinsics.DotPairs: "smlad %0, %1, %2, %3",
    intrinsics.MultiplyLowHalves: "smlabb %0, %1, %2, %3",
    intrinsics.MultiplyHighHalves: "smlatt %0, %1, %2, %3",
    intrinsics.WidenBytes: "sxtb16 %0, %1, ror #(8 * {first})",
    intrinsics.AddWidenedBytes: "sxtab16 %0, %1, %2",
    intrinsics.HighProduct: "smmlar %0, %1, %2, %3",
    intrinsics.ShiftDown: "asr %0, %1, %2",
    intrinsics.Saturate: "ssat %0, #{bits}, %1",
}
REGISTERS = (*(f"r{number}" for number in range(2, 13)), "lr")
"""Those beside r0 and r1, in the order in which `ldm` fills them."""
UNROLLED_QUADS = 18


@singledispatch
def spell(intrinsic: Intrinsic, model: str) -> str:
    """The C definition of an intrinsic."""
    names = [f"p{position}" for position in range(len(intrinsic.parameters))]
    instruction = INSTRUCTIONS[type(intrinsic)].format(**vars(intrinsic))
    operands = ", ".join(f'"r"({name})' for name in names)
    return (
        f"MAYBE_UNUSED static inline int32_t {intrinsic.name}({', '.join(f'int32_t {name}' for name in names)})\n"
        f'{{\n    int32_t result;\n    __asm__("{instruction}" : "=r"(result) : {operands});\n    return result;\n}}'
    )


def _routine(intrinsic: Intrinsic, model: str, body: Iterator[str]) -> str:
    """It is no C function, not even a naked one: stack protectors, profilers and sanitizers add code to those.

    Its symbol is global because link-time optimisation may put its callers in another object.
    """
    symbol = f"{model}_{intrinsic.name}"
    lines = [f'.pushsection .text.{symbol}, \\"ax\\", %progbits', ".syntax unified", ".thumb", ".balign 2"]
    lines += [f".global {symbol}", f".hidden {symbol}", f".type {symbol}, %function", ".thumb_func", f"{symbol}:"]
    text = "\n".join(f'    "{line}\\n"' for line in (*lines, *body, f".size {symbol}, . - {symbol}", ".popsection"))
    parameters = ", ".join(map(type_name, intrinsic.parameters))
    return f'void {intrinsic.name}({parameters}) __asm__("{symbol}");\n__asm__(\n{text});'


def _set(register: str, value: int) -> list[str]:
    return [f"movw {register}, #{value & 0xFFFF}", *[f"movt {register}, #{value >> 16 & 0xFFFF}"] * (value >> 16 != 0)]


def _move(opcode: str, pointer: str, registers: Sequence[str]) -> str:
    """Loads or stores registers, and advances the pointer."""
    if len(registers) == 1:
        return f"{opcode}r {registers[0]}, [{pointer}], #4"
    return f"{opcode}m {pointer}!, {{{', '.join(registers)}}}"


class _Stream:
    """Reads `count` words through a few registers, which are refilled by one instruction when they run out."""

    def __init__(self, pointer: str, registers: Sequence[str], count: int, lines: list[str]) -> None:
        self.pointer, self.registers, self.left, self.lines = pointer, registers, count, lines
        self.ready: list[str] = []

    def take(self) -> str:
        if not self.ready:
            self.ready = list(self.registers[: self.left])
            self.left -= len(self.ready)
            self.lines.append(_move("ld", self.pointer, self.ready))
        return self.ready.pop(0)


def _quads(tile: MultiplyTile, count: int, starts: bool) -> list[str]:
    """Adds so many words of each filter to the sums, or `starts` these. r0 has the inputs, and r1 the weights."""
    pixels, filters = tile.pixels, tile.filters
    sums, free = REGISTERS[: pixels * filters], list(REGISTERS[pixels * filters :])
    # The last register has the addend for raw inputs that merge, or takes plain weights as they are widened.
    spare = free.pop() if tile.raw or not tile.merged else ""
    widened, words = (free.pop(), 1) if tile.raw else ("", 2 * pixels)
    # Plain weights are widened once for all the pixels, whose inputs must then be there together.
    together = 1 if tile.merged or filters == 1 else pixels
    sizes = [
        (held, (len(free) - held) // together * together) for held in range(filters, len(free) - together + 1, filters)
    ]
    held, room = min(sizes, key=lambda size: filters / size[0] + words / size[1])
    lines: list[str] = []
    weights = _Stream("r1", free[:held], count * filters, lines)
    inputs = _Stream("r0", free[held : held + room], count * words, lines)

    def multiply(number: int, pixel: int, pair: str, halves: str, fresh: bool) -> None:
        total = sums[number * pixels + pixel]
        lines.append(f"smuad {total}, {pair}, {halves}" if fresh else f"smlad {total}, {pair}, {halves}, {total}")

    for quad in range(count):
        packed, raw = [weights.take() for _ in range(filters)], inputs.take() if tile.raw else ""
        for half in (0, 1):
            fresh = starts and not quad and not half
            if raw:
                merging = f"eor {widened}, {raw}, #{MERGED_MASK}" if half else f"sxtab16 {widened}, {spare}, {raw}"
                lines.append(merging if tile.merged else f"sxtb16 {widened}, {raw}, ror #{8 * half}")
            if tile.merged:
                lines += [f"sxtb16 {word}, {word}" for word in packed if half]
                for pixel in range(pixels):
                    pair = widened or inputs.take()
                    for number, word in enumerate(packed):
                        multiply(number, pixel, pair, word, fresh)
                continue
            pairs: list[str] = []
            for number, word in enumerate(packed):
                lines.append(f"sxtb16 {spare}, {word}, ror #{8 * half}")
                for pixel in range(pixels):
                    pairs += [] if number else [widened or inputs.take()]
                    multiply(number, pixel, pairs[pixel], spare, fresh)
    return lines


def _multiply_tile(tile: MultiplyTile) -> Iterator[str]:
    """The stack holds the start of the inputs, their last round's end, the place of the next sums, and their end."""
    cells = tile.pixels * tile.filters
    first, second = REGISTERS[cells : cells + 2]
    rounds, rest = divmod(tile.quads - 1, UNROLLED_QUADS)
    yield from [*_set("r12", 4 * cells), "mla r3, r3, r12, r2", "push {r0-r12, lr}"]
    if rounds > 1:
        yield from [*_set("r12", tile.quads * (4 if tile.raw else 8 * tile.pixels)), "add r12, r0", "str r12, [sp, #4]"]
    yield from _set("lr", MERGED_ADDEND) if tile.raw and tile.merged else ()
    yield "1:"
    yield from _quads(tile, tile.quads if rounds == 1 else rest + 1, starts=True)
    if rounds > 1:
        yield from [
            "2:",
            *_quads(tile, UNROLLED_QUADS, starts=False),
            f"ldr {first}, [sp, #4]",
            f"cmp r0, {first}",
            "bne 2b",
        ]
    yield from [f"ldrd {first}, {second}, [sp, #8]", _move("st", first, REGISTERS[:cells]), f"str {first}, [sp, #8]"]
    yield from ["ldr r0, [sp]", f"cmp {first}, {second}", "bne 1b", "pop {r0-r12, pc}"]


def _slide_three(slide: SlideThree) -> Iterator[str]:
    """Each column is loaded once, its upper two elements into one register, and added to up to three sums."""
    rows, weights, sums = ("r0", "r1", "r2"), ("r3", "r4", "r5", "r6", "r7"), ("r8", "r9", "r10")
    upper, lower, target = "r11", "r12", "lr"
    yield from ["push {r3-r11, lr}", "ldrd lr, r3, [sp, #40]", "add r3, r0", "str r3, [sp, #44]"]
    yield from ["1:", "ldr r12, [sp]", _move("ld", "r12", weights), "str r12, [sp]"]
    finished = 0
    for column, uses in slide.uses():
        if inside := 0 <= column < slide.columns:
            loads = [
                f"ldrsb {into}, [{row}, #{column * slide.channels}]"
                for into, row in zip((upper, lower, lower), rows, strict=True)
            ]
            yield from [*loads[:2], f"pkhbt {upper}, {upper}, {lower}, lsl #16", loads[2]]
        else:
            yield (
                f"mov {upper}, #{slide.fill * 0x10001}" if slide.fill >= 0 else f"mvn {upper}, #{~slide.fill * 0x10001}"
            )
        for pixel, tap in uses:
            total = sums[pixel % 3]
            yield f"smlad {total}, {upper}, {weights[tap]}, {total}" if tap else f"smuad {total}, {upper}, {weights[0]}"
            yield f"smlab{'bt'[tap % 2]} {total}, {lower if inside else upper}, {weights[3 + tap // 2]}, {total}"
            if tap == 2:
                finished += 1
                yield _move("st", target, [total])
    if slide.pitch > finished:
        yield from [*_set("r12", 4 * (slide.pitch - finished)), f"add {target}, r12"]
    yield from [*(f"adds {row}, #1" for row in rows), "ldr r3, [sp, #44]", "cmp r0, r3", "bne 1b", "pop {r3-r11, pc}"]


spell.register(MultiplyTile, lambda tile, model: _routine(tile, model, _multiply_tile(tile)))
spell.register(SlideThree, lambda slide, model: _routine(slide, model, _slide_three(slide)))
