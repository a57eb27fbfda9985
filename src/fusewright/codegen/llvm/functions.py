"""LLVM's spelling of memory access, control flow and whole functions.

Functions that share work, take scratch memory or can fail have the workspace as their first parameter,
and reach the runtime through it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable

import numpy as np

from fusewright.codegen.language import BOOL, BYTE, Block, Function, Instruction, walk
from fusewright.codegen.llvm.values import ValuePrinter, literal, suffix, type_name
from fusewright.codegen.llvm.x86_helpers import CPUID, PROBE_STACK, SAVED_STATE
from fusewright.machine import CACHE_LINE, Machine

ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'


def attributes_for(machine: Machine) -> str:
    """Code uses the features that the machine lists and no others. The processor's name only guides scheduling."""
    # Without fast-dpwssd, LLVM would split half of VNNI's multiply-adds into two instructions.
    features = machine.features + ",+fast-dpwssd" * (machine.has("avx512vnni") or machine.has("avxvnni"))
    tuning = f' "tune-cpu"="{machine.processor}"' * bool(machine.processor)
    probe = ' "probe-stack"="probe_stack"' * ("windows" in machine.triple)
    frames = ' "frame-pointer"="non-leaf"' * ("apple" in machine.triple)  # Apple's conventions ask for them.
    return f'{ATTRIBUTES} "target-features"="{features}"{tuning}{probe}{frames}'


class Module:
    """The text of functions that are compiled together. Each may be for another machine of one architecture."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.declarations: dict[str, str] = {}

    def add(self, function: Function, machine: Machine, exported: bool = True, optimised: bool = True) -> None:
        if "windows" in machine.triple:
            self.declarations["probe_stack"] = PROBE_STACK
        for helper in function.helpers:
            if helper.name not in self.declarations:
                self.add(helper, machine, exported=False)
        printer = FunctionPrinter(machine, self.declarations, function.name)
        printer.names = {parameter: f"%p{position}" for position, parameter in enumerate(function.parameters)}
        printer.workspace = next(iter(function.parameters), None)
        printer.block(function.body)
        result, parameters = type_name(function.result), map(printer.typed, function.parameters)
        self.definitions.append(printer.finish(result, parameters, exported, optimised))
        self.declarations[function.name] = ""

    def __str__(self) -> str:
        return "\n".join((*self.definitions, *self.declarations.values()))


def print_module(functions: Iterable[Function], machine: Machine) -> str:
    module = Module()
    for function in functions:
        module.add(function, machine)
    return str(module)


class FunctionPrinter(ValuePrinter):
    workspace: Instruction | None

    def __init__(self, machine: Machine, declarations: dict[str, str], name: str) -> None:
        super().__init__(machine, declarations)
        self.function_name = name
        self.stack: list[str] = []
        self.outlined: list[str] = []
        self.exits: list[str] = []
        self.labels = (f"b{number}" for number in itertools.count())
        self.current = "entry"

    def finish(self, result: str, parameters: Iterable[str], exported: bool = False, optimised: bool = True) -> str:
        attributes = attributes_for(self.machine) + " optnone noinline" * (not optimised)
        linkage = "" if exported else "internal "
        header = f"define {linkage}{result} @{self.function_name}({', '.join(parameters)}) {attributes} {{"
        ending = "ret void" if result == "void" else "unreachable"
        return "\n".join((*self.outlined, header, "entry:", *self.stack, *self.lines, ending, "}"))

    def block(self, block: Block) -> None:
        for item in block.instructions:
            self.names[item] = self.print(item)

    def jump(self, instruction: str, label: str) -> None:
        """Ends the current basic block, and starts the one called `label`."""
        self.lines += [instruction, f"{label}:"]
        self.current = label

    def allocate(self, kind: str, alignment: str = "") -> str:
        name = f"%s{len(self.stack)}"
        self.stack.append(f"{name} = alloca {kind}{alignment}")
        return name

    def runtime(self, result: str, callee: str, *arguments: str) -> str:
        assert self.workspace is not None
        return self.call(result, callee, self.typed(self.workspace), *arguments)

    def print_variable(self, item: Instruction) -> str:
        return self.allocate(type_name(item.dtype, item.lanes))

    def print_read(self, item: Instruction, slot: Instruction) -> str:
        return self.assign(f"load {type_name(item.dtype, item.lanes)}, ptr {self.name(slot)}")

    def print_assign(self, item: Instruction, slot: Instruction, value: Instruction) -> None:
        self.lines.append(f"store {self.typed(value)}, ptr {self.name(slot)}")

    def print_local(self, item: Instruction) -> str:
        return self.allocate(f"[{item.detail} x i8]", f", align {CACHE_LINE}")

    def print_table(self, item: Instruction) -> str:
        name, content = f"@table_{hashlib.sha256(item.detail).hexdigest()[:24]}", "\\" + item.detail.hex("\\")
        self.declarations[name] = (
            f'{name} = private constant [{len(item.detail)} x i8] c"{content}", align {CACHE_LINE}'
        )
        return name

    def print_advance(self, item: Instruction, pointer: Instruction, count: Instruction) -> str:
        return self.assign(f"getelementptr [{item.detail} x i8], {self.typed(pointer)}, {self.typed(count)}")

    def mask(self, count: Instruction, lanes: int) -> str:
        int32 = np.dtype(np.int32)
        counts = self.repeat("i32 " + self.assign(f"trunc {self.typed(count)} to i32"), int32, lanes)
        positions = literal(tuple(range(lanes)), int32)
        return f"<{lanes} x i1> " + self.assign(f"icmp slt <{lanes} x i32> {positions}, {counts}")

    def print_load(self, item: Instruction, pointer: Instruction, count: Instruction | None = None) -> str:
        dtype, lanes, address = BYTE if item.dtype == BOOL else item.dtype, item.lanes, self.typed(pointer)
        kind = type_name(dtype, lanes)
        if count is None:
            value = self.assign(f"load {kind}, {address}, align 1")
        elif count.opcode == "constant":
            part = f"<{count.detail} x {type_name(dtype)}>"
            value = self.assign(f"load {part}, {address}, align 1")
            value = self.permute(
                f"{part} {value}", f"{part} zeroinitializer", (min(n, count.detail) for n in range(lanes))
            )
        else:
            callee = f"llvm.masked.load.{suffix(dtype, lanes)}.p0"
            value = self.call(kind, callee, address, self.mask(count, lanes), f"{kind} zeroinitializer")
        return self.assign(f"icmp ne {kind} {value}, zeroinitializer") if item.dtype == BOOL else value

    def print_store(
        self, item: Instruction, pointer: Instruction, x: Instruction, count: Instruction | None = None
    ) -> None:
        dtype, value = x.dtype, self.typed(x)
        if dtype == BOOL:
            dtype, kind = BYTE, type_name(BYTE, x.lanes)
            value = f"{kind} " + self.assign(f"zext {value} to {kind}")
        if count is not None and count.opcode != "constant":
            self.call(
                "void",
                f"llvm.masked.store.{suffix(dtype, x.lanes)}.p0",
                value,
                self.typed(pointer),
                self.mask(count, x.lanes),
            )
            return
        if count is not None:
            value = f"<{count.detail} x {type_name(dtype)}> " + self.permute(value, value, range(count.detail))
        self.lines.append(f"store {value}, {self.typed(pointer)}, align 1")

    def print_prefetch(self, item: Instruction, pointer: Instruction) -> None:
        self.call("void", "llvm.prefetch.p0", self.typed(pointer), f"i32 {int(item.detail)}", "i32 2", "i32 1")

    def print_atomic(self, item: Instruction, pointer: Instruction, *values: Instruction) -> str:
        operands = ", ".join(map(self.typed, (pointer, *values)))
        if item.detail == "load":
            return self.assign(f"load atomic i64, {operands} acquire, align 8")
        if item.detail == "store":
            self.lines.append(f"store atomic {self.typed(values[0])}, {self.typed(pointer)} release, align 8")
            return ""
        if item.detail == "replace":
            return self.assign("extractvalue { i64, i1 } " + self.assign(f"cmpxchg {operands} acq_rel acquire") + ", 0")
        return self.assign(f"atomicrmw {item.detail} {operands} acq_rel")

    def print_pause(self, item: Instruction) -> None:
        if self.machine.triple.startswith("x86"):
            self.call("void", "llvm.x86.sse2.pause")
        elif self.machine.triple.startswith(("aarch64", "arm64")):
            self.call("void", "llvm.aarch64.isb", "i32 15")  # It waits about as long, where `yield` does nothing.

    def print_cpuid(self, item: Instruction, registers: Instruction, leaf: Instruction, subleaf: Instruction) -> None:
        self.declarations["cpuid"] = CPUID
        unused = ["i64 poison"] * 3
        arguments = self.typed(registers), *unused, *unused, self.typed(subleaf), *unused, self.typed(leaf)
        self.lines.append(f"call preserve_nonecc void @cpuid({', '.join(arguments)})")

    def print_saved_state(self, item: Instruction) -> str:
        self.declarations["saved_state"] = SAVED_STATE
        return self.invoke("i64", "@saved_state", ())

    def print_call(self, item: Instruction, *operands: Instruction) -> str:
        if item.detail is None:
            return self.invoke(type_name(item.dtype), self.name(operands[0]), map(self.typed, operands[1:]))
        return self.call(type_name(item.dtype), item.detail, *map(self.typed, operands))

    def print_function_address(self, item: Instruction) -> str:
        return f"@{item.detail}"

    def print_return(self, item: Instruction, result: Instruction | None = None) -> None:
        self.jump("ret void" if result is None else f"ret {self.typed(result)}", next(self.labels))

    def print_stop(self, item: Instruction) -> None:
        self.jump(f"br label %{self.exits[-1]}", next(self.labels))

    def print_if(self, item: Instruction, condition: Instruction) -> None:
        labels = [next(self.labels) for _ in range(len(item.blocks) + 1)]
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000000}' if item.detail else ""
        self.jump(f"br {self.typed(condition)}, label %{labels[0]}, label %{labels[1]}{odds}", labels[0])
        for block, following in zip(item.blocks, labels[1:], strict=True):
            self.block(block)
            self.jump(f"br label %{labels[-1]}", following)

    def print_forever(self, item: Instruction) -> None:
        top = next(self.labels)
        self.exits.append(next(self.labels))
        self.jump(f"br label %{top}", top)
        self.block(item.blocks[0])
        self.jump(f"br label %{top}", self.exits.pop())

    def print_loop(self, item: Instruction, end: Instruction) -> None:
        self.count(item.detail, "0", self.name(end), item.blocks[0])

    def count(self, counter: Instruction, start: str, end: str, body: Block) -> None:
        top, latch, after, before = next(self.labels), next(self.labels), next(self.labels), self.current
        if body.certain:
            self.jump(f"br label %{top}", top)
        else:
            self.jump(f"br i1 {self.assign(f'icmp slt i64 {start}, {end}')}, label %{top}, label %{after}", top)
        self.names[counter] = self.assign(f"phi i64 [{start}, %{before}], [%next_{top}, %{latch}]")
        self.block(body)
        self.jump(f"br label %{latch}", latch)
        self.lines.append(f"%next_{top} = add nuw nsw i64 {self.names[counter]}, 1")
        self.jump(f"br i1 {self.assign(f'icmp ne i64 %next_{top}, {end}')}, label %{top}, label %{after}", after)

    def print_parallel(self, item: Instruction, count: Instruction, worth: Instruction) -> None:
        """The body becomes a function of a range of iterations, and gets what it uses through a record."""
        inside = [instruction for block in item.blocks for instruction in walk(block)]
        used = dict.fromkeys([self.workspace, *(operand for instruction in inside for operand in instruction.operands)])
        captured = [value for value in used if value in self.names and value.opcode != "constant"]
        kinds = ["ptr" if value.opcode == "variable" else type_name(value.dtype, value.lanes) for value in captured]
        layout = "{" + ", ".join(kinds) + "}"
        record = self.allocate(layout, f", align {CACHE_LINE}")
        task = FunctionPrinter(self.machine, self.declarations, f"{self.function_name}_task{len(self.outlined)}")
        for position, (value, kind) in enumerate(zip(captured, kinds, strict=True)):
            field = f"getelementptr {layout}, ptr %s, i32 0, i32 {position}"
            self.lines.append(f"store {kind} {self.name(value)}, ptr {self.assign(field.replace('%s', record))}")
            task.names[value] = task.assign(f"load {kind}, ptr {task.assign(field.replace('%s', '%record'))}")
        counter, thread = item.detail
        task.workspace, task.names[thread] = self.workspace, "%thread"
        task.block(item.blocks[0])
        task.count(counter, "%start", "%end", item.blocks[1])
        self.outlined.append(task.finish("void", ["ptr %record", "i64 %start", "i64 %end", "i64 %thread"]))
        self.runtime(
            "void", "share", f"ptr @{task.function_name}", f"ptr {record}", self.typed(count), self.typed(worth)
        )

    def leave_unless(self, condition: str, *report: str) -> None:
        failed, passed = next(self.labels), next(self.labels)
        self.jump(f"br {condition}, label %{passed}, label %{failed}", failed)
        if report:
            self.runtime("void", *report)
        self.jump("ret void", passed)

    def print_threads(self, item: Instruction) -> str:
        """The first word of a workspace is the call's thread count."""
        assert self.workspace is not None
        return self.assign(f"load i64, {self.typed(self.workspace)}")

    def print_scratch(self, item: Instruction, size: Instruction) -> str:
        pointer = self.runtime("ptr", "reserve_scratch", f"i64 {item.detail}", self.typed(size))
        self.leave_unless("i1 " + self.assign(f"icmp ne ptr {pointer}, null"))
        return pointer

    def print_checked(self, item: Instruction, value: Instruction, valid: Instruction, *shown: Instruction) -> str:
        self.leave_unless(self.typed(valid), "report_index", *map(self.typed, shown))
        return self.name(value)
