"""What is compared: changes to a kernel's Tuning, and edits of its source."""

from typing import NamedTuple

from fastnoise._backends.cuda import nvrtc
from fastnoise._backends.cuda.tuning import Tuning, default_tuning
from fastnoise._backends.job import DTYPES, TRAITS

IN_USE, RELEASED = "in use", "1.0.0's choices"

# Each is a file, the text to replace, and its replacement.
EDITS = {
    # 2^52 + 2^32 + x, times m / 2^32, plus a constant, has the high half of x * m in its low word.
    # That moves work from the integer multiplier to the FP64 pipe, which is idle.
    "FP64 multiplies": (
        "device.cuh",
        '    asm("{.reg .b64 p; mul.wide',
        """    if (m == kPhilox0) {
      const double rest = 0x1p52 + 0x1p32 - m * 0x1p20 - m - 0.5;
      high = __double2loint(fma(__hiloint2double(0x43300001, x), m * 0x1p-32, rest));
      low = x * m;
    } else asm("{.reg .b64 p; mul.wide""",
    ),
    "keys added up in the loop": ("dense.cu", "lasting_keys(", "round_keys("),
}


class Candidate(NamedTuple):
    name: str
    tuning: Tuning
    edit: str = ""

    def sources(self, variant):
        headers = nvrtc.headers()
        if self.edit:
            file, old, new = EDITS[self.edit]
            if headers[file].count(old) != 1:
                raise ValueError(f"the edit {self.edit!r} no longer fits {file}")
            headers[file] = headers[file].replace(old, new)
        return nvrtc.source(variant, self.tuning), headers


def candidates(variant, arch):
    """The one in use comes first."""
    usual = default_tuning(variant, arch)
    itemsize, table = DTYPES[variant.dtype].itemsize, TRAITS[variant.op].table
    shapes = [(512, 1), (512, 2), (1024, 1), (256, 3), (256, 4), (128, 8)]
    if TRAITS[variant.op].sums:
        released = usual
        changes = [
            {"threads": threads, "resident": resident, "team": threads // 32, "tile": t, "chunk": c}
            for threads, resident, t in [
                (256, 2, 1024),
                (512, 1, 1024),
                (256, 3, 512),
                (512, 2, 256),
            ]
            for c in (1, 4, 32)
        ]
    elif not TRAITS[variant.op].dense:  # It has only the kernel that takes any view.
        released, table = usual, None
        changes = [
            {"view_threads": threads, "view_chunk": chunk}
            for threads in (64, 128, 256)
            for chunk in (1, 4, 32)
        ]
    elif variant.strided:
        released = usual._replace(chunk=0)
        changes = [
            {"threads": threads, "resident": resident, "team": threads // 32, "chunk": chunk}
            for threads, resident in shapes[:4]
            for chunk in (2, 8, 32)
        ]
    else:
        tile = 128 if itemsize == 8 else 512
        released = usual._replace(threads=512, resident=1, tile=tile, team=1, chunk=4096)
        changes = [
            {"threads": threads, "resident": resident, "team": threads // 32, "tile": t, "chunk": c}
            for threads, resident in shapes[: 5 if table else 6]
            for t in {8: (128,), 1: (512, 1024)}.get(itemsize, (256, 512))
            for c in (2, 8, 32, 4096)
        ]
    changes += [{"copies": 4}] * bool(table)
    found = {usual: IN_USE}
    for change in changes:
        new = {field: value for field, value in change.items() if getattr(usual, field) != value}
        found.setdefault(usual._replace(**new), " ".join(f"{k}={v}" for k, v in new.items()))
    listed = [Candidate(name, tuning) for tuning, name in found.items()]
    edited = [Candidate(name, usual, name) for name in EDITS if not variant.strided]
    return [listed[0], Candidate(RELEASED, released), *listed[1:], *edited]
