"""Generators, and the rules by which a draw gets its key."""

import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import Generator
from tests.oracle import assert_same_bits, expected

STATE = {"version": 1, "seed": 2**64 - 1, "stream": 7, "offset": 2**34 - 2}
# As release 1.0 wrote it. Every later release must read it.
PICKLE = (
    b"\x80\x02cfastnoise\nGenerator\nq\x00)\x81q\x01}q\x02(X\x07\x00\x00\x00versionq\x03K\x01"
    b"X\x04\x00\x00\x00seedq\x04\x8a\t\xff\xff\xff\xff\xff\xff\xff\xff\x00X\x06\x00\x00\x00stream"
    b"q\x05K\x07X\x06\x00\x00\x00offsetq\x06\x8a\x05\xfe\xff\xff\xff\x03ub."
)


def test_stored_states_give_the_same_bits():
    loaded = Generator(0)
    loaded.load_state_dict(STATE)
    assert pickle.dumps(loaded, 2) == PICKLE
    for g in (loaded, pickle.loads(PICKLE)):
        assert g.state_dict() == STATE
        assert fastnoise.randn(1, dtype=torch.float64, generator=g).item() == 0.01090096001885573


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_moves_on_its_own(duplicate):
    g = Generator(1, stream=2, offset=3)
    twin = duplicate(g)
    first = fastnoise.randn(5, generator=g)
    assert (g.offset, twin.offset) == (8, 3)
    assert_same_bits(fastnoise.randn(5, generator=twin), first)


@pytest.mark.parametrize(
    ("state", "error", "text"),
    [
        (STATE | {"version": 2}, ValueError, "version 2"),
        ({"seed": 1}, ValueError, "version None"),
        ({"version": 1, "seed": 1}, ValueError, "must hold"),
        (STATE | {"offset": -1}, ValueError, "offset"),
        (STATE | {"stream": 1.5}, TypeError, "stream"),
        (torch.get_rng_state(), TypeError, "state_dict"),
    ],
)
def test_a_bad_state_changes_nothing(state, error, text):
    g = Generator(1, stream=2, offset=3)
    with pytest.raises(error, match=text):
        g.load_state_dict(state)
    assert (g.seed, g.stream, g.offset) == (1, 2, 3)


def test_seeds_have_torchs_range():
    for seed in (-(2**63), -1, 0, 2**64 - 1):
        assert Generator(seed).seed == torch.Generator().manual_seed(seed).initial_seed()
        assert_same_bits(
            fastnoise.randn(3, seed=seed), fastnoise.randn(3, generator=Generator(seed))
        )
    for seed in (-(2**63) - 1, 2**64):
        with pytest.raises(ValueError, match="seed"):
            Generator(seed)
    assert Generator(np.uint64(2**64 - 1), offset=np.int8(3)).state_dict()["seed"] == 2**64 - 1


def test_a_child_ignores_the_offset_and_moves_nothing():
    g = Generator(1, offset=50)
    assert g.child("a", np.int64(2)).state_dict() == Generator(1).child("a", 2).state_dict()
    assert g.offset == 50
    for labels in [(), (1.0,), (True,), (None,), ((1, 2),)]:
        with pytest.raises(TypeError, match="label"):
            g.child(*labels)


def test_the_last_position_can_be_read_once():
    g = Generator(0, offset=2**63 - 1)
    fastnoise.randn(1, generator=g)
    assert copy.copy(g).offset == 2**63
    with pytest.raises(ValueError, match="past 2"):
        fastnoise.randn(1, generator=g)


def test_threads_never_share_a_window():
    g, interval = Generator(5), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            parts = list(pool.map(lambda _: fastnoise.randn(7, generator=g), range(2000)))
    finally:
        sys.setswitchinterval(interval)
    whole = fastnoise.randn(2000, 7, seed=5)
    assert sorted(part.tolist() for part in parts) == sorted(whole.tolist())


@pytest.mark.parametrize("shape", [(5,), (3, 1000)])
def test_the_default_key_is_two_words_of_torchs_cpu_generator(device, shape):
    torch.manual_seed(1)
    keys = [torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist() for _ in range(2)]
    state = torch.get_rng_state()
    torch.manual_seed(1)
    views = [torch.empty(shape, device=device), torch.empty(shape[::-1], device=device).t()]
    for (seed, stream), x in zip(keys, views, strict=True):
        want = expected("normal", (1.0, 0.0), (seed % 2**64, stream % 2**64, 0), x)
        assert_same_bits(fastnoise.normal_(x), want)
    assert torch.equal(torch.get_rng_state(), state)


def test_explicit_keys_and_empty_draws_leave_torch_alone(device):
    state, g = torch.get_rng_state(), Generator(0)
    fastnoise.randn(3, device=device, seed=1)
    fastnoise.randn(3, device=device, generator=Generator(1))
    for generator in (None, g):
        assert fastnoise.randn(0, 3, device=device, generator=generator).shape == (0, 3)
        assert fastnoise.randn(3, device="meta", generator=generator).is_meta
        assert fastnoise.randperm(0, device=device, generator=generator).shape == (0,)
        assert fastnoise.normal_([], generator=generator) == []
    assert g.offset == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_generator_listed_twice_gives_consecutive_rows(device):
    g = Generator(4)
    assert_same_bits(
        fastnoise.randn(2, 5, device=device, generator=[g, g]), fastnoise.randn(2, 5, seed=4)
    )


def test_a_list_of_generators_moves_whole_or_not_at_all():
    generators = [Generator(0), Generator(1, offset=2**63 - 2)]
    with pytest.raises(ValueError, match="past 2"):
        fastnoise.randn(2, 3, generator=generators)
    assert [g.offset for g in generators] == [0, 2**63 - 2]


def saved_and_loaded(g):
    torch.save(g, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("g", [Generator(5, offset=3), fastnoise.replay.Generator(5, "T4")])
def test_torch_load_reads_a_generator(g):
    assert saved_and_loaded(g).state_dict() == g.state_dict()


class Named(Generator):
    __slots__ = ("slot", "unset")


class NamedReplay(fastnoise.replay.Generator):
    __slots__ = ("slot", "unset")


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
@pytest.mark.parametrize("make", [lambda: Named(1), lambda: NamedReplay(1, "T4")])
def test_copies_keep_a_subclasss_attributes(make, duplicate):
    g = make()
    g.offset += 4
    assert g.__getstate__() == g.state_dict()
    g.name, g._hidden, g.slot = "a", "b", "c"
    twin = duplicate(g)
    g.offset += 4
    assert (twin.name, twin._hidden, twin.slot, twin.offset) == ("a", "b", "c", 4)


def test_a_library_that_takes_it_for_torchs_is_told_the_way_out():
    with pytest.raises(TypeError, match=r"no 'device'.*torch\.Generator.*fastnoise\.patch"):
        _ = fastnoise.Generator(0).device.type
    assert not hasattr(fastnoise.Generator(0), "device")
