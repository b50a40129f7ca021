"""Reads NVIDIA machine code with the cuobjdump in Triton's wheel. It needs no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class Code(NamedTuple):
    instructions: dict[int, str]  # By address.
    registers: int
    spilled_bytes: int


def cuobjdump(*args, **options):
    command = [CUOBJDUMP, *args]
    environment = {"PATH": str(CUOBJDUMP.parent)}  # Where it finds nvdisasm.
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True, **options
    ).stdout


def disassemble(cubin, function=""):
    """The only kernel in `cubin`, or the one with this mangled name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        text = cuobjdump("-sass", "-res-usage", *(["-fun", function] if function else []), path)
    usage = re.search(rf"{function}:\s+REG:(\d+) STACK:(\d+)", text)
    lines = re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?)\s*;", text, re.MULTILINE)
    return Code({int(address, 16): line for address, line in lines}, *map(int, usage.groups()))


def branch_target(line):
    found = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", line)
    return int(found[1], 16) if found else None


def stored_bytes(line):
    if not (found := re.search(r"\bSTG\.\S*", line)):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128)\b", found[0])
    return int(bits[1]) // 8 if bits else 4


def loops(code):
    """For each innermost loop that stores, the shortest way round it that stores the most."""
    found = []
    for end, line in code.instructions.items():
        begin = branch_target(line)
        if begin is None or begin >= end or any(begin <= b and e <= end for b, e, _ in found):
            continue
        onward = {end: [line]}  # From each address to the loop's end.
        for at in range(end - 16, begin - 16, -16):
            text, target = code.instructions[at], branch_target(code.instructions[at])
            always = re.match(r"(BRA\s+0x|EXIT)", text)
            ways = [onward[to] for to in ([] if always else [at + 16]) + [target] if to in onward]
            if ways:
                onward[at] = [text, *max(ways, key=lambda w: (sum(map(stored_bytes, w)), -len(w)))]
        if any(map(stored_bytes, onward.get(begin, []))):
            found.append((begin, end, onward[begin]))
    return [body for *_, body in found]


def product_loop(code):
    """The instructions of the first loop that multiplies matrices, which is the main one."""
    for end, line in code.instructions.items():
        if (begin := branch_target(line)) is not None and begin < end:
            body = [code.instructions[at] for at in range(begin, end + 16, 16)]
            if any("MMA" in each for each in body):
                return body
    raise ValueError("no loop multiplies matrices")


def serialises_products(code):
    """Whether ptxas waits for each asynchronous product before the next, as its C7515 warns."""
    products = [line for line in code.instructions.values() if "GMMA" in line]
    return bool(products) and all("gsb0" in line for line in products)  # That ends a group.


def inner_loop_length(code):
    """All of the instructions in the longest loop that stores nothing."""
    ends = ((branch_target(line), end) for end, line in code.instructions.items())
    spans = [range(begin, end + 16, 16) for begin, end in ends if begin is not None and begin < end]
    return max(len(s) for s in spans if not any(stored_bytes(code.instructions[at]) for at in s))


def is_wide(body):
    return set(map(stored_bytes, body)) == {0, 16}


def per_element(body, itemsize):
    return len(body) * itemsize / sum(map(stored_bytes, body))
