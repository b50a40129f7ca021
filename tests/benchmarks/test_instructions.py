"""The sm_90 hot loops stay within their budgets. These are counts, not timings."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import instructions, sass


@pytest.mark.parametrize("dtype", instructions.BUDGETS, ids=str)
def test_budgets(dtype):
    counts = list(instructions.ours(dtype))
    assert len(counts) == sum(map(len, instructions.BUDGETS[dtype].values()))
    assert [count for count in counts if not count.within_budget] == []
    # Philox alone takes nine, so less would mean that the wrong loop was read.
    cheap = "bernoulli", "dropout", "integers"
    for count in counts:
        assert count.per_element > (11 if any(name in count.kernel for name in cheap) else 15)


def test_a_value_of_a_sum_is_within_a_fills_budget():
    counts = list(instructions.sum_counts())
    assert [count.within_budget and count.per_element > 15 for count in counts] == [True, True]


def test_the_budgets_of_variates_and_rounding():
    counts = list(instructions.view_counts())
    assert [c for c in counts if not (c.within_budget and c.per_element > c.budget / 2)] == []


def attention_cases():
    """Each takes seconds to compile, so `make test` has only one with any number of keys."""
    for case in instructions.ATTENTION_BUDGETS:
        is_usual = case[2] or case[:2] == (64, "causal")
        yield pytest.param(case, id=str(case), marks=[] if is_usual else pytest.mark.matrix)


@pytest.mark.parametrize("case", list(attention_cases()))
def test_attentions_budgets(case):
    counts = list(instructions.attention_counts([case]))
    assert [count for count in counts if not (count.within_budget and count.per_element > 15)] == []
    assert len(counts) == 3


def test_products_are_serialised_if_each_ends_a_group():
    def serialises(*ends):
        lines = [f"HGMMA.64x32x16.F32.BF16 R88, gdesc[UR8], R88{end}" for end in ends]
        return sass.serialises_products(sass.Code(dict(enumerate([*lines, "EXIT"])), 8, 0))

    assert serialises(", gsb0", ", gsb0")
    assert not serialises("", ", gsb0")
    assert not serialises()


def test_the_counter_follows_the_path_that_stores():
    lines = [
        "MOV R0, RZ",
        "@P0 BRA 0x40",  # Skips a rare case.
        "CALL.REL 0x900",
        "MOV R1, R2",
        "@P1 BRA 0x60",  # Would skip the store.
        "STG.E.128 [R2], R4",
        "@P2 BRA 0x10",
        "EXIT",
    ]
    (body,) = sass.loops(sass.Code(dict(zip(range(0, 128, 16), lines, strict=True)), 8, 0))
    assert (sass.is_wide(body), sass.per_element(body, 2)) == (True, 0.5)
    stores = [f"STG.E{size} [R2], R4" for size in (".U8", ".U16", "", ".64", ".128.STRONG.GPU")]
    assert list(map(sass.stored_bytes, stores)) == [1, 2, 4, 8, 16]
    assert not instructions.Count("", torch.float32, 24.1, 24, 8, 0).within_budget
    assert not instructions.Count("", torch.float32, 20.0, 24, 8, 4).within_budget
