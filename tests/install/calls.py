"""A call of each random operator that takes plain tensors, made up from its schema."""

import warnings

import torch
from torch.utils._pytree import tree_leaves

from fastnoise._install.table import Kind, row_of
from fastnoise._keys import default
from fastnoise._keys.torch_cpu import next_words
from fastnoise._torch import dispatcher
from tests import gpu_keys

LAYERS = "attention", "lstm", "gru", "rnn_"
OPERATORS = {
    name.removeprefix("aten::"): operator
    for name, operator in sorted(dispatcher.random_operators().items())
    if row_of(name).kind not in (Kind.WARNS, Kind.NO_DRAW) and not any(w in name for w in LAYERS)
}
NUMBERS = {"p": 0.3, "mean": 0.5, "std": 2.0, "low": 2, "high": 99, "from": 1, "to": 9, "n": 96}
NUMBERS |= {"size": [8, 12], "num_samples": 3, "train": True, "training": True, "lambd": 2.0}
NUMBERS |= {"lower": 0.1, "upper": 0.4}


def arguments(name, device="cpu", transposed=False):
    def tensor(values):
        return (values.t().contiguous().t() if transposed else values).to(device)

    rates, given = torch.arange(8, 104.0).view(8, 12) / 128, {}
    for each in OPERATORS[name]._schema.arguments:
        if each.name == "high" and str(each.type) == "Tensor":
            given["high"] = torch.tensor(99)
        elif each.name == "out" and name.startswith(("multinomial", "randperm")):
            shape = (96,) if "perm" in name else (8, 3)
            given["out"] = tensor(torch.zeros(shape, dtype=torch.int64))
        elif str(each.type) == "Tensor":
            values = {"count": rates * 128, "out1": rates > 0}.get(each.name, rates.clone())
            given[each.name] = tensor(values - 0.5 if "rrelu" in name else values)
        elif each.name == "device":
            given["device"] = torch.device(device)
        elif each.name in NUMBERS:
            given[each.name] = NUMBERS[each.name]
        elif not each.has_default_value():
            given[each.name] = None
    return given


def call(name, given):
    result = dispatcher.call(OPERATORS[name], OPERATORS[name], given)
    return list(result) if isinstance(result, tuple) else [result]


def seed():
    """With a GPU, the CPU's generator is set to give the GPU's keys, so it can be the oracle."""
    torch.manual_seed(0)
    if torch.cuda.is_available():
        torch.default_generator.set_state(gpu_keys.cpu_state(0))


def seeded(function, *args, **kwargs):
    """Its result, and the state that the CPU's generator would have if it had given every key."""
    seed()
    before, result = torch.get_rng_state(), function(*args, **kwargs)
    if torch.cuda.is_initialized() and default.rule is default.Rule.OWN_GENERATOR:
        on_gpus = sum(each.get_offset() // 4 for each in torch.cuda.default_generators)
        if any(torch.is_tensor(each) and each.is_cuda for each in tree_leaves(result)):
            assert on_gpus or torch.equal(torch.get_rng_state(), before), "the CPU gave a GPU's key"
        next_words(torch.default_generator, 2 * on_gpus)
    return result, torch.get_rng_state()


def after_keys(count):
    return seeded(next_words, torch.default_generator, 2 * count)[1]


def assert_same(got, want, note=None):
    message = None if note is None else lambda text: f"{note}: {text}"
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False, msg=message)


def past_float32(generator=None, device="cpu"):
    """torch has deprecated integers that the dtype cannot hold, so they go to the fallback."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return torch.empty(5000, device=device).random_(2**30, generator=generator)
