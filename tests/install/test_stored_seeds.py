"""What plain torch made from a stored seed is made again under install."""

import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import fastnoise

from .calls import assert_same

pytestmark = pytest.mark.filterwarnings("error:.*fastnoise")


def assert_as_in_plain_torch(function):
    want = function()
    fastnoise.install()
    assert_same(function(), want)


def test_a_split_and_a_loaders_order():
    def indices():
        torch.manual_seed(0)
        order = list(DataLoader(range(50), shuffle=True))
        return random_split(range(50), [40, 10], torch.Generator().manual_seed(42))[
            1
        ].indices, order

    assert_as_in_plain_torch(indices)


@pytest.mark.parametrize("method", ["FourierFT", "VeRA", "PSOFT", "AdaMSS"])
def test_an_adapter_that_plain_torch_saved(method, device, tmp_path):
    peft = pytest.importorskip("peft")
    kind, options = {
        "FourierFT": (peft.FourierFTConfig, {"n_frequency": 9}),
        "VeRA": (peft.VeraConfig, {"r": 4, "save_projection": False}),
        "PSOFT": (peft.PsoftConfig, {"r": 4, "psoft_svd": "lowrank"}),
        "AdaMSS": (peft.AdamssConfig, {"r": 4, "num_subspaces": 2}),
    }[method]
    weight, x = fastnoise.randn(16, 16, seed=1), fastnoise.randn(3, 16, seed=2, device=device)

    def base():
        model = nn.Sequential(nn.Linear(16, 16, bias=False, device=device))
        model[0].weight.data.copy_(weight)
        return model

    tuned = peft.get_peft_model(base(), kind(target_modules=["0"], **options)).eval()
    with torch.no_grad():
        fastnoise.normal_([each for each in tuned.parameters() if each.requires_grad], seed=3)
    tuned.save_pretrained(tmp_path)
    fastnoise.install()
    assert_same(peft.PeftModel.from_pretrained(base(), tmp_path).eval()(x), tuned(x))
    assert not torch.allclose(tuned(x), base()(x))


def test_transformers_watermarks(device):
    transformers = pytest.importorskip("transformers")

    def marks():
        green = transformers.WatermarkLogitsProcessor(50, device)
        options = {"sampling_table_size": 64, "sampling_table_seed": 0, "context_history_size": 4}
        table = transformers.SynthIDTextWatermarkLogitsProcessor(2, [1], device=device, **options)
        tokens = torch.ones(1, 3, dtype=torch.int64, device=device)
        return green(tokens, torch.zeros(1, 50, device=device)), table.sampling_table

    assert_as_in_plain_torch(marks)


def function_in(module, name):
    """A draw from a generator, made by a function that has that name in that module."""
    code = (lambda d: torch.randn(9, device=d, generator=torch.Generator(d))).__code__
    return types.FunctionType(code.replace(co_name=name), {"__name__": module, "torch": torch})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("trak.projectors", "generate_sketch_matrix"),
        ("tabpfn.architectures.tabpfn_v2", "add_column_embeddings"),
    ],
)
def test_only_the_tables_code_keeps_a_gpus_values(module, name):
    listed, want = function_in(module, name), function_in("mine", name)("cuda")
    fastnoise.install()
    assert_same(listed("cuda"), want)
    for other in (function_in("mine", name), function_in(module, "mine")):
        assert not torch.equal(other("cuda"), want)
    fastnoise.install(strict=True)
    with pytest.raises(RuntimeError, match=f"{name} rebuilds values"):
        listed("cuda")
    listed("cpu")
    fastnoise.install(match_cpu=True)
    assert_same(listed("cuda"), listed("cpu"))


def test_svd_lowrank_elsewhere_draws_from_fastnoise(installed):
    torch.manual_seed(0), torch.svd_lowrank(torch.eye(5), 2)
    after = torch.get_rng_state()
    torch.manual_seed(0), fastnoise.randn(1)
    assert torch.equal(torch.get_rng_state(), after)
