"""This thread's call stack, and warnings that point at the user's line in it."""

import contextlib
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

import torch

_FASTNOISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = _FASTNOISE, _TORCH, contextlib.__file__
_INDUCTORS = re.compile(r"\bc[a-z2-7]{51}\.py$")  # It names each of its modules by a hash.


def frames() -> Iterator[FrameType]:
    """From the caller's outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_FASTNOISE)


def callers_frame() -> FrameType | None:
    """The nearest that is not fastnoise's."""
    return next((frame for frame in frames() if not is_ours(frame)), None)


def is_called_by_torch() -> bool:
    caller = callers_frame()
    return caller is not None and caller.f_code.co_filename.startswith(_TORCH)


def calling_function() -> tuple[str, str]:
    """The module and the name of the nearest function that is neither fastnoise's nor torch's."""
    frame = _users_frame()
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def users_line() -> tuple[str, int]:
    """The nearest line that is not fastnoise's, torch's, or written by one of torch's compilers."""
    frame = _users_frame()
    return frame.f_code.co_filename, frame.f_lineno


def _users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    is_generated = file.startswith("<eval_with_key>") or _INDUCTORS.search(file)
    return not (is_generated or file.startswith(_NOT_THE_USERS))


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the nearest line that is neither fastnoise's nor torch's."""
    level = 1
    for frame in frames():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            break
        level += 1
    warnings.warn(message if "fastnoise" in message else f"fastnoise: {message}", category, level)
