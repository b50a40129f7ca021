"""Keeps compiled kernels on disk, so that each process and rank does not compile them again."""

import contextlib
import hashlib
import marshal
import os
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastnoise")


def remember(inputs: str, build: Callable[[], tuple[bytes, ...]]) -> tuple[bytes, ...]:
    """What `build` returns, which must depend on `inputs` alone.

    An entry starts with a digest of its name and contents. So one that is damaged, or that another
    process is still writing, is built again, and writers need no lock.
    """
    if not FOLDER.is_absolute():  # The user has no home.
        return build()
    name = hashlib.sha256(f"{marshal.version} {inputs}".encode()).hexdigest()
    path = FOLDER / name

    def sealed(contents: bytes) -> bytes:
        return hashlib.sha256(name.encode() + contents).digest() + contents

    with contextlib.suppress(OSError):
        if (entry := path.read_bytes()) == sealed(entry[32:]):
            return tuple(marshal.loads(entry[32:]))
    built = build()
    with contextlib.suppress(OSError):  # A read-only or full disk only costs time.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(sealed(marshal.dumps(built)))
    return built
