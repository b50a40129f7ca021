"""CPU code that gives wrong values is refused before it touches anything."""

import pickle
import warnings

import pytest
import torch

import fastnoise
from fastnoise import _C, _backends
from fastnoise._backends import cpu, selfcheck
from fastnoise._backends.job import CODES, TRAITS, VARIANTS
from tests import targets
from tests.oracle import assert_same_bits


@pytest.fixture
def unchecked():
    """As in a new process."""
    with targets.serving_cpu({}):
        cpu._checked.cache_clear()
        cpu.check_replay.cache_clear()
        yield


def spoil(monkeypatch, name, change):
    real = getattr(_C, name)
    monkeypatch.setattr(_C, name, lambda *args: real(*change(*args)))


@pytest.mark.parametrize("path", cpu.PATHS)
def test_a_wrong_path_is_refused(unchecked, monkeypatch, path):
    bad = cpu.PATHS.index(path)
    spoil(monkeypatch, "cpu_fill", lambda *a: (*a[:3], a[3] ^ (a[0] == bad), *a[4:]))
    x, g, state = torch.ones(64), fastnoise.Generator(1), torch.get_rng_state()
    with fastnoise.use_backend(f"cpu-{path}" if bad else "auto"):
        for draw in (
            lambda: fastnoise.normal_(x, generator=g),
            lambda: fastnoise.uniform_(x),
            lambda: fastnoise.randperm(5, generator=g),
            lambda: fastnoise.multinomial(x, 3, True, generator=g),
        ):
            with pytest.raises(RuntimeError, match=f"refuses its cpu-{path} .*normal.*reinstall"):
                draw()
    assert x.eq(1).all()
    assert g.offset == 0
    assert torch.equal(torch.get_rng_state(), state)
    for other in set(cpu.PATHS) - {path}:
        with fastnoise.use_backend(f"cpu-{other}"):
            assert fastnoise.randn(1, seed=12345).item() == pytest.approx(0.9162, abs=1e-4)


def test_a_gpu_is_not_blamed_for_it(unchecked, monkeypatch):
    spoil(monkeypatch, "cpu_fill", lambda *a: (*a[:3], 0, *a[4:]))
    with targets.serving_cpu({"cuda": lambda *_: lambda *_: None}), warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeError, match="refuses its cpu-"):
            fastnoise.randn(3)
        assert not _backends.failures


def test_every_kernel_is_checked():
    kernel = cpu.load()
    for variant in VARIANTS:

        def faulty(job, seed, *key, variant=variant):
            is_hit = (job.op, job.dtype, bool(job.dims)) == variant
            if not is_hit or targets.reads_key(variant):
                kernel(job, seed ^ is_hit, *key)

        assert selfcheck.wrong_operations(faulty) == [TRAITS[variant.op].name]


def test_an_fma_that_rounds_twice_is_seen():
    """A sum in any wider type would lose so small a shift."""
    kernel = cpu.load()
    for dtype in 2, 3:

        def faulty(job, *key, dtype=dtype):
            if (job.op, job.dtype) == (CODES["normal"], dtype) and job.constants[1] < 1e-35:
                job = job._replace(constants=(job.constants[0], 0.0))
            kernel(job, *key)

        assert selfcheck.wrong_operations(faulty) == ["normal"]


@pytest.mark.parametrize(
    ("step", "draw", "fewer"),
    [("argsort", "randperm", 1), ("winners", "multinomial", 2), ("choose", "multinomial", 2)],
)
def test_a_wrong_step_after_the_noise_is_refused(unchecked, monkeypatch, step, draw, fewer):
    spoil(monkeypatch, step, lambda *a: (*a[:fewer], a[fewer] - 1, *a[fewer + 1 :]))
    with pytest.raises(RuntimeError, match=f"wrong values for {draw} on"):
        fastnoise.randperm(5)


@pytest.mark.parametrize("wide", [False, True])
def test_a_wrong_replay_is_refused(unchecked, monkeypatch, wide):
    saved = pickle.dumps(fastnoise.replay.Generator(0, "T4"))
    cpu.check_replay.cache_clear()
    spoil(monkeypatch, "replay", lambda *a: (*a[:7], 1.001 if a[9] == wide else 1.0, *a[8:]))
    for make in (lambda: fastnoise.replay.Generator(0, "T4"), lambda: pickle.loads(saved)):
        with pytest.raises(RuntimeError, match=r"replay's .* wrong values"):
            make()


def test_it_passes_once_and_under_any_mode(unchecked, monkeypatch):
    calls = []
    spoil(monkeypatch, "argsort", lambda *a: calls.append(a) or a)
    torch.set_flush_denormal(True)
    try:
        with torch.device("meta"), torch.inference_mode():
            first = fastnoise.randn(3, seed=1, device="cpu")
    finally:
        torch.set_flush_denormal(False)
    with fastnoise.use_backend("cpu"):
        assert_same_bits(fastnoise.randn(3, seed=1), first)
    cpu.load()
    assert len(calls) == 1


@pytest.mark.cross
@pytest.mark.parametrize("name", targets.REMOTE)
def test_other_builds_give_the_answers(name):
    assert not selfcheck.wrong_operations(targets.REMOTE[name][1]()())
