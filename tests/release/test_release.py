"""Holds the package to the record of each release. record.py makes them; never edit one."""

import copy
import functools
import json
import pickle
import pkgutil
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import fastnoise

from . import installed_layers, interface, more_draws, programs, variates
from .on_gpu import gpu_results
from .programs import PROGRAMS, position_of_torch, results
from .record import NEED_THE_MIGRATION
from .saved import reopen


def records(name):
    paths = sorted(Path(__file__).parent.glob(f"*/{name}.json"))
    return {path.parent: json.loads(path.read_text("utf-8")) for path in paths}


RECORDS = records("record")
# These put tensors or a torch.Generator on the CPU, whatever the default device.
NEED_THE_CPU = {
    "checkpoint",
    "each_fallback_takes_one_key",
    "installed",
    "installed_lstm",
    "patch_with_a_torch_generator",
}
each_release = pytest.mark.parametrize("folder", RECORDS, ids=lambda folder: folder.name)


def each(section, records=RECORDS, skip=()):
    cases = [
        pytest.param(folder, name, want, id=f"{folder.name}-{name}")
        for folder, record in records.items()
        for name, want in record[section].items()
        if name not in skip
    ]
    assert cases
    return pytest.mark.parametrize(("folder", "name", "want"), cases)


def migrate(folder, monkeypatch):
    """The one step that docs/upgrading.md asks of a program from release 1."""
    if folder.name.startswith("1."):
        monkeypatch.setattr(
            fastnoise, "install", functools.partial(fastnoise.install, match_cpu=True)
        )


def available(names):
    return [name for name in names if "fastnoise.triton:" not in name or find_spec("triton")]


def assert_same(got, want):
    for place, (a, b) in enumerate(zip(got, want, strict=True)):
        if isinstance(b, dict) and "near" in b:
            a, b = a["near"], pytest.approx(b["near"], rel=1e-5, abs=1e-5)
        assert a == b, f"result {place}"


@each_release
def test_public_names_take_the_same_calls(folder):
    names = RECORDS[folder]["names"]
    for name in available(names):
        now = interface.description(pkgutil.resolve_name(name))
        was = copy.deepcopy(names[name])
        if name == "fastnoise:install" and folder.name.startswith("1."):
            (keep,) = [each for each in was["parameters"] if each[0] == "keep_cpu_generators"] or [
                []
            ]
            keep[2:] = ["None"]  # The one default that has changed. It was False.
        assert not interface.breaks(was, now), name


@each_release
def test_commands_keep_their_flags(folder):
    now = interface.commands()
    for command, flags in RECORDS[folder]["commands"].items():
        assert set(flags) <= set(now[command]), command


@each("operators")
def test_operators_take_the_same_arguments(folder, name, want):
    (now,) = (schema for schema in interface.operators() if schema.startswith(f"{name}("))
    assert torch._C.parse_schema(now).is_backward_compatible_with(torch._C.parse_schema(want))


@each("programs")
def test_programs_give_the_same_results(folder, name, want, monkeypatch):
    if name in NEED_THE_MIGRATION:
        migrate(folder, monkeypatch)
    assert_same(results(PROGRAMS[name]), want)


@each("programs", skip=[name for name in PROGRAMS if not name.startswith("installed_")])
def test_the_migration_changes_no_other_program(folder, name, want, monkeypatch):
    migrate(folder, monkeypatch)
    assert_same(results(PROGRAMS[name]), want)


@pytest.mark.gpu
@each(
    "programs",
    {folder: RECORDS[folder] for folder in RECORDS if folder.name == "1.2.0"},
    skip=NEED_THE_CPU,
)
def test_so_they_do_with_a_gpu_as_the_default_device(folder, name, want, monkeypatch):
    def on_cpu(function):
        def call(*args):
            with torch.device("cpu"):
                return function(*args)

        return call

    for module in (programs, installed_layers, more_draws, variates):
        monkeypatch.setattr(module, "position_of_torch", on_cpu(position_of_torch))
    monkeypatch.setattr(programs, "_plain", on_cpu(programs._plain))
    migrate(folder, monkeypatch)
    torch.manual_seed(2024)
    with torch.device("cuda"):
        got = results(PROGRAMS[name])
    assert_same(got, want)


@pytest.mark.gpu
@each("programs", records("gpu"))
def test_programs_for_a_gpu_give_the_same_results(folder, name, want, monkeypatch):
    migrate(folder, monkeypatch)
    assert_same(gpu_results(name), want)


@each("saved")
def test_saved_files_open_and_give_the_same_results(folder, name, want):
    if name.endswith(".jit") and not hasattr(torch.jit, "load"):
        pytest.skip("this torch has no TorchScript")
    with zipfile.ZipFile(folder / "saved.zip") as archive:
        assert_same(results(lambda: reopen(name, archive.read(name))), want)


@each_release
def test_pickled_functions_and_classes_are_the_public_ones(folder):
    with zipfile.ZipFile(folder / "saved.zip") as archive:
        members = [name for name in archive.namelist() if name.startswith("names/")]
        assert members
        for member in available(members):
            public = pkgutil.resolve_name(member.removeprefix("names/"))
            assert pickle.loads(archive.read(member)) is public, member
            assert pickle.loads(pickle.dumps(public)) is public, member


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, /, b, c=1, *, d=2: 0, True),
        (lambda a, /, b, c=1, *, new=0, d=2, **more: 0, True),
        (lambda renamed, b=0, c=1, new=0, d=2: 0, True),
        (lambda a, /, b, c=1, *, d=2, new: 0, False),
        (lambda a, /, b, new=0, c=1, *, d=2: 0, False),
        (lambda a, /, renamed, c=1, *, d=2: 0, False),
        (lambda a, b, /, c=1, *, d=2: 0, False),
        (lambda a, /, b, *, c=1, d=2: 0, False),
        (lambda a, /, b, c, *, d=2: 0, False),
        (lambda a, /, b, c=1, *, d=3: 0, False),
        (lambda a, /, b, c=1: 0, False),
        (property(lambda self: 0), False),
    ],
)
def test_additions_are_allowed_and_breaks_are_not(new, allowed):
    old = interface.description(lambda a, /, b, c=1, *, d=2: 0)
    assert (not interface.breaks(old, interface.description(new))) == allowed
