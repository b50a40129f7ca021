"""Compiled kernels are kept on disk, and nothing that happens to the files gives a wrong one."""

import copy
import os
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastnoise
from fastnoise._backends.cuda import cache, nvrtc
from fastnoise._backends.job import CODES, Variant
from tests import simulated_cuda, targets

SOURCE, HEADERS = '#include "a.h"', {"a.h": "__global__ void k(int* x) { *x = 1; }"}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "fastnoise")
    return cache.FOLDER


def never():
    raise AssertionError("it was built again")


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    for setting, want in [("", tmp_path / ".cache"), (tmp_path, tmp_path)]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(setting))
        assert runpy.run_path(cache.__file__)["FOLDER"] == want / "fastnoise"


def test_the_key_covers_source_headers_options_version_and_target(folder, monkeypatch):
    compiler = copy.copy(simulated_cuda.compiler(90))
    first = compiler.build(SOURCE, HEADERS, 90)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", lambda *_: never())
        assert compiler.build(SOURCE, HEADERS, 90) == first
    compiler.build(SOURCE + "\n", HEADERS, 90)
    compiler.build(SOURCE, {"a.h": HEADERS["a.h"].replace("1", "2")}, 90)
    compiler.build(SOURCE, HEADERS, 80)
    compiler.version = (99, 0)
    compiler.build(SOURCE, HEADERS, 90)
    monkeypatch.setattr(nvrtc, "OPTIONS", nvrtc.OPTIONS[:1])
    compiler.build(SOURCE, HEADERS, 90)
    assert len(list(folder.iterdir())) == 6


def test_a_damaged_or_misplaced_entry_is_built_again(folder):
    cache.remember("other", lambda: (b"else",))
    (path,) = folder.iterdir()
    other = path.read_bytes()
    path.unlink()
    cache.remember("inputs", lambda: (b"ptx", b""))
    (path,) = folder.iterdir()
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [other, *flipped, *(good[:size] for size in range(len(good)))]:
        path.write_bytes(damaged)
        assert cache.remember("inputs", lambda: (b"new",)) == (b"new",)
        assert cache.remember("inputs", never) == (b"new",)


def test_writers_may_race():
    entry, together = (os.urandom(2**20),), threading.Barrier(4)

    def use(_):
        for inputs in "abcde":
            together.wait(10)
            assert cache.remember(inputs, lambda: entry) == entry

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert cache.remember("e", never) == entry


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("A file in its place stops root too, as permissions would not.")
    assert cache.remember("inputs", lambda: (b"ptx",)) == (b"ptx",)


def test_the_guard_checks_a_kernel_from_the_cache(monkeypatch):
    compiler = simulated_cuda.compiler(90)
    idle = b".version 8.0 .target sm_90 .address_size 64 .visible .entry fastnoise_dense() { ret; }"
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", lambda *_: (idle, b""))
        compiler.compile(Variant(CODES["uniform"], 2, False), 90)
    with targets.serving_cpu({"cuda": targets.cuda_loader(90)}), fastnoise.use_backend("cuda"):
        with pytest.raises(RuntimeError, match="differ from the CPU"):
            fastnoise.uniform_(torch.empty(9))
