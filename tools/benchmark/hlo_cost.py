"""Counts the kernels of a GPU program, and the bytes that they read and write, from its HLO text.

This is a proxy for time on a memory-bound device. It ignores caches, and it counts a library call
as one kernel that reads each operand once.
"""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
_WORKSPACE = re.compile(r"\bs8\[\d+\]")  # of a library call; no step computes with int8 vectors
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_KERNEL |= {"after-all", "add-dependency", "async-update"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}  # of operand 0
_UPDATE_OPERANDS = {"dynamic-update-slice": 1, "scatter": 2}  # which are written into operand 0
# Each element of the result needs one element of each operand.
_ELEMENTWISE = {"bitcast", "reshape", "transpose", "copy", "convert", "bitcast-convert", "select"}
_ELEMENTWISE |= {"add", "subtract", "multiply", "divide", "negate", "maximum", "minimum", "compare"}


class ProgramCost(NamedTuple):
    """The cost of one execution. A loop with no static trip count is counted for one iteration."""

    kernel_count: float = 0
    traffic_bytes: float = 0
    dynamic_loop_count: float = 0


class _Instruction(NamedTuple):
    name: str
    opcode: str
    operands: list[str]
    attributes: str
    element_count: int
    byte_count: float


class _Computation(NamedTuple):
    instructions: dict[str, _Instruction]  # each follows its operands
    root: str


def sum_costs(costs: list[ProgramCost], weights: list[float] | None = None) -> ProgramCost:
    """Returns the weighted sum of `costs`."""
    weights = weights or [1] * len(costs)
    return ProgramCost(*(math.sumprod(field, weights) for field in zip(*costs, strict=True)))


def count_cost(hlo_text: str) -> ProgramCost:
    """Returns the cost of an optimized module, as `jax.stages.Compiled.as_text` prints it."""
    computations, entry_name = {}, None
    for is_entry, name, body in _COMPUTATION.findall(hlo_text):
        computations[name] = _parse_computation(body)
        if is_entry:
            entry_name = name
    if entry_name is None:
        raise ValueError("hlo_text has no ENTRY computation")
    return _count_computation(entry_name, computations)


def _parse_computation(body: str) -> _Computation:
    instructions, root = {}, ""
    for match in filter(None, map(_INSTRUCTION.match, body.splitlines())):
        is_root, name, shape, opcode, operands, attributes = match.groups()
        shape = _WORKSPACE.sub("", shape)
        element_count, byte_count = 0, 0.0
        for dtype, dimensions in _ARRAY.findall(shape):
            size = math.prod(map(int, re.findall(r"\d+", dimensions)))
            element_count += size
            byte_count += size * (8 if dtype == "pred" else int(re.findall(r"\d+", dtype)[0])) / 8
        instructions[name] = _Instruction(
            name, opcode, _find_names(operands), attributes, element_count, byte_count
        )
        if is_root:
            root = name
    return _Computation(instructions, root)


def _find_names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _find_callees(instruction: _Instruction, key_pattern: str) -> list[str]:
    values = re.findall(rf"\b(?:{key_pattern})=(\{{.*?\}}|\S+)", instruction.attributes)
    return _find_names(" ".join(values))


def _count_computation(name: str, computations: dict[str, _Computation]) -> ProgramCost:
    def count_callees(instruction: _Instruction, key_pattern: str) -> list[ProgramCost]:
        callees = _find_callees(instruction, key_pattern)
        return [_count_computation(callee, computations) for callee in callees]

    costs, instructions = [], computations[name].instructions
    for instruction in instructions.values():
        opcode = instruction.opcode
        if opcode in _NO_KERNEL or opcode.endswith("-done"):
            continue
        if opcode == "custom-call" and '"AllocateBuffer"' in instruction.attributes:
            continue
        if opcode == "while":
            if trip_count := _TRIP_COUNT.search(instruction.attributes):  # its condition never runs
                costs.append(sum_costs(count_callees(instruction, "body"), [int(trip_count[1])]))
            else:
                costs += [*count_callees(instruction, "body|condition"), ProgramCost(0, 0, 1)]
        elif opcode == "conditional":
            branches = count_callees(instruction, r"branch_computations|\w+_computation")
            costs.append(max(branches, key=lambda cost: cost.traffic_bytes))
        elif opcode in ("call", "async-start"):
            costs += count_callees(instruction, "to_apply|calls")
        elif opcode in ("fusion", "fusion-start"):
            (callee,) = _find_callees(instruction, "calls")
            costs.append(ProgramCost(1, _count_kernel_bytes(computations[callee])))
        else:
            kernel = {
                operand: instructions[operand]._replace(opcode="parameter", operands=[])
                for operand in instruction.operands
            }
            kernel[instruction.name] = instruction
            costs.append(
                ProgramCost(1, _count_kernel_bytes(_Computation(kernel, instruction.name)))
            )
    return sum_costs(costs)


def _count_kernel_bytes(kernel: _Computation) -> float:
    """Returns the bytes that one kernel writes to its results and reads from its parameters."""
    instructions = kernel.instructions

    def skip_bitcasts(name: str) -> _Instruction:
        instruction = instructions[name]
        if instruction.opcode == "bitcast":
            return skip_bitcasts(instruction.operands[0])
        return instruction

    def get_bytes(instruction: _Instruction, element_count: int) -> float:
        return instruction.byte_count * element_count / max(instruction.element_count, 1)

    root = instructions[kernel.root]
    results = map(skip_bitcasts, root.operands if root.opcode == "tuple" else [root.name])
    needed_counts = dict.fromkeys(instructions, 0)  # the elements of each that are computed or read
    in_place, byte_count = set(), 0.0
    for result in results:
        written_count = result.element_count
        update_index = _UPDATE_OPERANDS.get(result.opcode)
        if update_index and skip_bitcasts(result.operands[0]).opcode == "parameter":
            written_count = instructions[result.operands[update_index]].element_count
            in_place.add(result.name)
        needed_counts[result.name] = written_count
        byte_count += get_bytes(result, written_count)

    for instruction in reversed(instructions.values()):
        needed_count = needed_counts[instruction.name]
        if instruction.opcode == "parameter":
            byte_count += get_bytes(instruction, min(needed_count, instruction.element_count))
        for index, operand in enumerate(instruction.operands):
            if index == 0 and instruction.name in in_place:
                # A scatter reads the elements that it combines with its updates.
                needed_counts[operand] += needed_count if instruction.opcode == "scatter" else 0
            elif instruction.opcode == "get-tuple-element":
                needed_counts[operand] += needed_count
            elif instruction.opcode in _ELEMENTWISE or (
                index == 0 and instruction.opcode in _PARTIAL_READS
            ):
                needed_counts[operand] += min(needed_count, instruction.element_count)
            elif needed_count:
                needed_counts[operand] += instructions[operand].element_count
    return byte_count
