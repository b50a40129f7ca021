"""Builds runner.cpp with setup.py's own flags, and presents it as a back end's kernel."""

import ctypes
import functools
import hashlib
import runpy
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import torch

from fastnoise._backends import cpu
from fastnoise._backends.job import TRAITS, Job
from tests.extents import extents

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SETUP = ROOT / "setup.py"
SANITIZE = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Compiler, flags for every file, and the command that runs the result.
BUILDS = {
    "aarch64": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]),
    "simde": ("g++", ["-DEMULATED_AVX512", "-Wno-psabi"], []),
    "sanitized": ("g++", SANITIZE, []),
    "clang": ("clang++", [], []),
}


@functools.cache
def build(name):
    compiler, extra, prefix = BUILDS[name]
    setup = runpy.run_path(str(SETUP))
    parts = [path for each in ("cpu", "ops", "replay") for path in ROOT.glob(f"csrc/{each}/*")]
    parts += HERE / "runner.cpp", *HERE.rglob("*.h")
    inputs = sorted([SETUP, *ROOT.glob("csrc/*.h"), *parts])
    stamp = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + repr(extra).encode())
    folder = ROOT / "build" / f"runner-{name}-{stamp.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    program = folder / "runner"

    def compile_one(source):
        flags = setup["GNU"] if name == "aarch64" else setup["flags"](source, False)
        if name == "simde" and source.stem == "avx512":
            flags = [*setup["GNU"], "-O1", f"-I{HERE / 'simde'}"]
        elif name == "simde":  # Its other paths are only linked.
            flags = [*flags, "-O0"]
        output = folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([compiler, *flags, *extra, "-c", source, "-o", output], check=True)

    with filelock.FileLock(folder / "lock"):
        if not program.exists():
            with ThreadPoolExecutor(2) as pool:  # The other test process may be waiting for this.
                list(pool.map(compile_one, (path for path in inputs if path.suffix == ".cpp")))
            link = [compiler, *extra, *folder.glob("*.o"), "-pthread", "-o", program]
            subprocess.run(link, check=True)
    return [*prefix, program]


def replay(name, path, threads, *launch):
    """The values of `_C.replay`, given its arguments less the address."""
    request = struct.pack("<5Q2dQ", threads, *launch)
    out = subprocess.check_output([*build(name), path, "replay"], input=request)
    return torch.frombuffer(bytearray(out), dtype=torch.float64 if launch[-1] else torch.float32)


def fused(name, a, b, c):
    """By the portable path's `fused`, which on x86 is software."""
    request = struct.pack("<Q", a.itemsize) + np.stack([a, b, c], 1).tobytes()
    out = subprocess.check_output([*build(name), "portable", "fused"], input=request)
    return np.frombuffer(out, a.dtype)


@functools.cache
def load(name, path):
    """The process ends when its input closes."""
    process = subprocess.Popen([*build(name), path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdin.write(cpu.tables())

    def send(*words, kind="Q"):
        process.stdin.write(struct.pack(f"<{len(words)}{kind}", *words))

    def kernel(job, seed, stream, offset, keys):
        job = Job._make(job)  # The shortcut passes plain tuples.
        ranges = extents(job, keys)
        send(len(ranges))
        for address, nbytes in ranges:
            send(address, nbytes)
            process.stdin.write(ctypes.string_at(address, nbytes))
        first_key = keys and keys + 24 * job.row
        send(job.op, job.dtype, torch.get_num_threads(), seed, stream, offset, first_key)
        traits = TRAITS[job.op]
        integers = [each % 2**64 for each in job.constants[: traits.integers]]
        send(*(*integers, 0, 0)[:2], traits.working[job.dtype])
        send(*(*job.constants[traits.integers :], *[0] * 9)[:9], kind="d")
        send(len(job.spans) // 3, *job.spans, *job.operands, len(job.dims), job.run)
        send(*sum(job.dims, ()))
        process.stdin.flush()
        for address, nbytes in ranges:
            data = process.stdout.read(nbytes)
            assert len(data) == nbytes, f"the runner ended with status {process.wait()}"
            ctypes.memmove(address, data, nbytes)

    return kernel
