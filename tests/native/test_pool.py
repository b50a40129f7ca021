"""The threads that draw where torch's OpenMP pool cannot be had."""

import subprocess

import pytest

from tests.native.remote import HERE, ROOT


def run_pool(folder, *, flags=(), arguments=()):
    sources = HERE / "pool.cpp", ROOT / "csrc/cpu/threads.cpp"
    program = folder / "pool"
    subprocess.run(["g++", "-std=c++17", *flags, *sources, "-o", program], check=True)
    options = {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=20"}
    return subprocess.run([program, *arguments], env=options, capture_output=True, text=True)


@pytest.mark.cross
def test_threads_are_kept_and_shared_without_a_race_and_survive_exit(tmp_path):
    done = run_pool(tmp_path, flags=["-fsanitize=thread"])
    assert done.returncode == 0, done.stderr


@pytest.mark.cross
def test_a_child_forked_during_draws_gets_threads_of_its_own(tmp_path):
    # ThreadSanitizer does not support new threads in such a child. It aborts where one reuses
    # the id of a thread that the parent was just starting.
    done = run_pool(tmp_path, arguments=["fork"])
    assert done.returncode == 0, done.stderr
