"""A pytest plugin for `make quick`, which leaves out what is slow.

With --quick, the heavy optional libraries count as missing, and the tests in slow.txt do not run.
With --measure as well, they do run, and slow.txt is written anew from the processor time they took.
"""

import collections
import os
import sys
from pathlib import Path

import pytest

SLOW = Path(__file__).with_name("slow.txt")
LIMIT = 0.5  # Seconds for one test function, with all of its parameters.
HEAVY = """accelerate diffusers gpytorch lightning megatron opacus peft pyro scipy torchdata
    torchvision transformers""".split()  # noqa: SIM905
_seconds = collections.Counter()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")
    parser.addoption("--measure", action="store_true", help="with --quick: find the slow tests")


def pytest_configure(config):
    if config.getoption("quick"):
        sys.modules.update(dict.fromkeys(HEAVY))


def _function(nodeid):
    return nodeid.partition("[")[0]


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = set() if config.getoption("measure") else set(SLOW.read_text().splitlines())
        items[:] = [
            item
            for item in items
            if _function(item.nodeid) not in slow and not item.get_closest_marker("gpu")
        ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.started = sum(os.times()[:4])
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.processor_time = sum(os.times()[:4]) - item.started  # xdist passes it on.
    return report


def pytest_runtest_logreport(report):
    if report.when == "teardown":
        _seconds[_function(report.nodeid)] += getattr(report, "processor_time", 0)
    elif report.duration > 4 * LIMIT:  # It waits, say for processes that outlive it.
        _seconds[_function(report.nodeid)] += report.duration


def pytest_sessionfinish(session):
    if session.config.getoption("measure") and not hasattr(session.config, "workerinput"):
        SLOW.write_text("".join(sorted(f"{name}\n" for name, s in _seconds.items() if s > LIMIT)))
