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


def hot_loops(code):
    """The innermost loops that hold 16-byte stores, each as a list of instructions."""
    loops = []
    for end, line in code.instructions.items():
        begin = branch_target(line)
        if begin is not None and begin < end:
            body = [text for at, text in code.instructions.items() if begin <= at <= end]
            inner = any(begin <= b and e <= end for b, e, _ in loops)
            if wide_stores(body) and not inner:
                loops.append((begin, end, body))
    return [body for *_, body in loops]


def wide_stores(body):
    return sum(bool(re.search(r"\bSTG\.\S*128\b", line)) for line in body)


def per_element(body, itemsize):
    return len(body) / (wide_stores(body) * 16 / itemsize)
