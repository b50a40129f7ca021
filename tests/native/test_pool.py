"""The threads that draw where torch's OpenMP pool cannot be had."""

import subprocess

import pytest

from tests.native.remote import HERE, ROOT


@pytest.mark.cross
def test_threads_are_kept_and_shared_and_survive_forks_and_exit(tmp_path):
    sources = HERE / "pool.cpp", ROOT / "csrc/cpu/threads.cpp"
    program = tmp_path / "pool"
    subprocess.run(["g++", "-std=c++17", "-fsanitize=thread", *sources, "-o", program], check=True)
    options = {"TSAN_OPTIONS": "die_after_fork=0 halt_on_error=1 atexit_sleep_ms=20"}
    done = subprocess.run([program], env=options, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
