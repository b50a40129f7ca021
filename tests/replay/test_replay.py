import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fastnoise
from fastnoise import _C, replay
from fastnoise.replay import _gpus
from tests import targets
from tests.native import remote

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
PRINTOUTS = json.loads((Path(__file__).parent / "torch_cuda_printouts.json").read_text())
SMALL = (3, 512)  # 1536 threads, so that small draws take several rounds.


def philox(seed, block, thread):
    x = [block & 0xFFFFFFFF, block >> 32, thread, 0 * thread]
    for r in range(10):
        k0, k1 = (seed + r * 0x9E3779B9) % 2**32, ((seed >> 32) + r * 0xBB67AE85) % 2**32
        a, b = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [b >> 32 ^ x[1] ^ k0, b & 0xFFFFFFFF, a >> 32 ^ x[3] ^ k1, a & 0xFFFFFFFF]
    return x


def model(seed, resident, block, n, wide):
    """One launch, element by element with cuRAND's formulas, and the blocks that it uses."""
    grid, lanes = min(-(-n // 256) * 256, resident), 2 if wide else 4
    i = np.arange(n, dtype=np.uint64)
    w, lane = philox(seed, block + i // (grid * lanes), i % grid), i // grid % lanes
    if wide:
        u = (w[0] ^ w[1] << 21) * 2.0**-53 + 2.0**-54
        v = ((w[2] ^ w[3] << 21) * 2.0**-52 + 2.0**-53) * np.pi
    else:
        x, y = (np.where(lane < 2, w[k], w[k + 2]).astype(np.float32) for k in (0, 1))
        step = np.float32(2**-32) * np.float32(6.2831855)
        u, v = (x * np.float32(2**-32) + np.float32(2**-33)).astype(float), y * step + step / 2
    z = np.sqrt(-2 * np.log(u)) * np.where(lane % 2, np.cos(v), np.sin(v))
    return torch.from_numpy(z), -(-n // (grid * lanes))


def assert_matches(got, want):
    """A 16-bit value next to a rounding boundary may fall on either side of it."""
    assert got.shape == want.shape
    rtol = torch.finfo(got.dtype).eps if got.element_size() == 2 else 0
    atol = 1e-13 if got.dtype in (torch.float64, torch.complex128) else 1e-5
    if got.is_complex():
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    torch.testing.assert_close(got.double(), want.to(got.device).double(), rtol=rtol, atol=atol)


def boundaries(resident):
    """Sizes round a block, round each lane of the grid, and over several rounds."""
    edges = [256, *(k * resident for k in (1, 2, 3, 4, 8))]
    return [1, 0, 3, *(edge + d for edge in edges for d in (-1, 0, 1)), 9 * resident + 300, 5]


@pytest.mark.parametrize("printout", PRINTOUTS["printouts"], ids=lambda p: str(p["gpu"]))
def test_values_printed_on_real_gpus(printout, device):
    gpu = {None: "T4", "H100": "H100 SXM"}.get(printout["gpu"], printout["gpu"])
    g = replay.Generator(printout["seed"], gpu=gpu)
    if "resident_threads" in printout:
        assert g.gpu[0] * g.gpu[1] == printout["resident_threads"]
    for _ in range(printout["earlier_small_draws"]):
        g.randn(4)
    z = g.randn(printout["numel"], dtype=getattr(torch, printout["dtype"]), device=device)
    assert z.device == device
    for index, value in printout["values"].items():
        assert z[int(index)].item() == pytest.approx(value, abs=6e-5)


@pytest.mark.parametrize(
    ("gpu", "last"), [("GTX 950M", 0.2480), ("GTX 1050 Ti", -0.1346), ("T4", -0.1346)]
)
def test_one_seed_differs_between_cards(gpu, last):
    assert replay.Generator(12345, gpu=gpu).randn(10241)[-1] == pytest.approx(last, abs=6e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_call_after_call(dtype, device, monkeypatch):
    monkeypatch.setattr(replay, "_STAGED", 7000)
    seed, block = 2**64 - 12345, 2**32 - 20  # The counter carries on the way.
    g = replay.Generator(seed, gpu=SMALL)
    g.offset = 4 * block
    for n in boundaries(1536):
        got = g.randn(n, dtype=dtype, device=device)
        assert got.dtype == dtype
        if n:
            want, used = model(seed, 1536, block, n, dtype == torch.float64)
            assert_matches(got, want)
            block += used
        assert g.offset == 4 * block


# One thread of a block, part of a block, and enough for threads on every platform.
LAUNCHES = pytest.mark.parametrize(("n", "grid"), [(1, 256), (97, 256), (600_001, 10240)])


@pytest.mark.parametrize("path", _C.cpu_paths())
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
@LAUNCHES
def test_every_instruction_set(path, wide, threads, n, grid):
    out = torch.zeros(n + 1, dtype=torch.float64 if wide else torch.float32)
    _C.replay(_C.cpu_paths().index(path), threads, out.data_ptr(), n, 7, 9, grid, 0.5, 1.0, wide)
    assert_matches(out[:n], model(7, grid, 9, n, wide)[0] * 0.5 + 1)
    assert out[n] == 0


@pytest.mark.cross
@pytest.mark.parametrize("target", targets.REMOTE)
@pytest.mark.parametrize("wide", [False, True])
@LAUNCHES
def test_other_builds(target, wide, n, grid):
    targets.require_remote(*target.split("-"))
    got = remote.replay(*target.split("-"), 3, n, 7, 9, grid, 0.5, 1.0, wide)
    assert_matches(got, model(7, grid, 9, n, wide)[0] * 0.5 + 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_tensor_is_halved_after_blocks_are_reserved_for_it(dtype, monkeypatch):
    monkeypatch.setattr(replay, "_LAUNCH_BYTES", 10000 * dtype.itemsize)
    monkeypatch.setattr(replay, "_STAGED", 7000)
    g, wide = replay.Generator(1, gpu=SMALL), dtype == torch.float64
    block, parts = model(1, 1536, 0, 20001, wide)[1], []
    for n in (10000, 5000, 5001):
        part, used = model(1, 1536, block, n, wide)
        parts.append(part)
        block += used
    assert_matches(g.randn(20001, dtype=dtype), torch.cat(parts))
    assert g.offset == 4 * block


def real_card():
    card = torch.cuda.get_device_properties(0)
    return card.multi_processor_count, card.max_threads_per_multi_processor


@pytest.mark.gpu
@pytest.mark.hardware("has no real card's name")
def test_the_real_card_by_name():
    try:
        found = replay.Generator(0, gpu=torch.cuda.get_device_name(0)).gpu
    except ValueError as error:
        pytest.skip(str(error))
    assert found == real_card()


@pytest.mark.gpu
@pytest.mark.hardware("does not give the values of torch's own randn")
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
@pytest.mark.parametrize("seed", [12345, 2**64 - 3])
def test_against_the_real_card(seed, dtype):
    g = replay.Generator(seed, gpu=real_card())
    torch.manual_seed(seed)
    for k, n in enumerate(boundaries(g.gpu[0] * g.gpu[1])):
        want = torch.randn(n, dtype=dtype, device="cuda:0")
        assert_matches(g.randn(n, dtype=dtype, device="cuda:0" if k % 2 else "cpu"), want)
        assert g.offset == torch.cuda.default_generators[0].get_offset(), n


@pytest.mark.gpu
@pytest.mark.hardware("does not give the values of torch's randn where it splits a draw")
@pytest.mark.parametrize(
    ("dtype", "n"),
    [
        (torch.float32, 2**29),  # The largest that stays whole.
        (torch.float32, 2**29 + 1),
        (torch.bfloat16, 2**30 + 3),
        (torch.float64, 2**29 + 1),  # One half fits, and the other is halved again.
    ],
    ids=str,
)
def test_over_2_gib_against_the_real_card(dtype, n):
    if torch.cuda.mem_get_info(0)[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    g = replay.Generator(5, gpu=real_card())
    torch.manual_seed(5)
    for size in (n, 1000):
        want = torch.randn(size, dtype=dtype, device="cuda:0")
        got = g.randn(size, dtype=dtype, device="cuda:0")
        for a, b in zip(got.split(2**25), want.split(2**25), strict=True):
            assert_matches(a, b)
        assert g.offset == torch.cuda.default_generators[0].get_offset()


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        ("Tesla T4", (40, 1024)),
        (" t 4", (40, 1024)),
        ("NVIDIA GeForce GTX 1050 Ti", (6, 2048)),
        ("gtx1050ti", (6, 2048)),
        ("Tesla V100-SXM2-16GB", (80, 2048)),
        ("Tesla P100-PCIE-16GB", (56, 2048)),
        ("NVIDIA A100-SXM4-40GB", (108, 2048)),
        ("NVIDIA A100 80GB PCIe", (108, 2048)),
        ("NVIDIA H100 80GB HBM3", (132, 2048)),
        ("NVIDIA H100 PCIe", (114, 2048)),
        ("NVIDIA H200", (132, 2048)),
        ("NVIDIA A10G", (80, 1536)),
        ("NVIDIA RTX 6000 Ada Generation", (142, 1536)),
        ("NVIDIA GeForce RTX 4090", (128, 1536)),
        ("NVIDIA GeForce RTX 3080 Laptop GPU", (48, 1536)),
        ([7, 1024], (7, 1024)),
    ],
)
def test_names(name, pair):
    assert replay.Generator(0, gpu=name).gpu == pair


def test_no_name_hides_another():
    assert len(_gpus._by_key()) == sum(map(len, _gpus._CARDS.values()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("H100", r"ambiguous.*'H100 PCIe', 'H100 SXM'.*\(114, 2048\)"),
        ("NVIDIA GeForce RTX 3080", "ambiguous.*'RTX 3080 10GB', 'RTX 3080 12GB'"),
        ("RTX 4091", "unknown.*'RTX 4090'"),
        ("4090", "unknown.*'RTX 4090'"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "unknown"),  # A slice has fewer SMs.
        ("", "unknown"),
    ],
)
def test_doubtful_names(name, message):
    with pytest.raises(ValueError, match=message + r".*gpu=\(sm_count, max_threads_per_sm\)"):
        replay.Generator(0, gpu=name)


@pytest.mark.parametrize("gpu", [None, 40, (40,), (0, 1024), (1024, 40), (40.0, 1024)], ids=str)
def test_bad_pairs(gpu):
    with pytest.raises((TypeError, ValueError), match="gpu"):
        replay.Generator(0, gpu=gpu)


def test_refused_and_empty_draws_move_nothing():
    g = replay.Generator(0, gpu="T4")
    with pytest.raises(TypeError, match="int64"):
        g.randn(3, dtype=torch.int64)
    with pytest.raises(ValueError, match="size"):
        g.randn(-1)
    with pytest.raises(ValueError, match="multiple of 4"):
        g.offset = 2
    with pytest.raises(RuntimeError, match="pass it in"):
        torch.vmap(lambda x: x + g.randn(2), randomness="different")(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="pass it in"):
        make_fx(lambda x: x + g.randn(2))(torch.ones(2))
    with torch._subclasses.FakeTensorMode(), pytest.raises(TypeError, match="FakeTensor"):
        g.randn(2)
    assert g.randn(2, 0).shape == (2, 0)
    assert g.randn(3, device="meta").is_meta
    assert g.offset == 0


def test_compiled_code_moves_on():
    g, twin = replay.Generator(0, gpu="T4"), replay.Generator(0, gpu="T4")
    compiled = torch.compile(lambda x: x + g.randn(4), backend="eager")
    for _ in range(3):
        assert torch.equal(compiled(torch.ones(4)), 1 + twin.randn(4))


def test_checkpointing():
    def layer(x):
        g.offset += 8
        return x * g.randn(4)

    g, x = replay.Generator(0, gpu="T4"), torch.ones(4, requires_grad=True)
    y = fastnoise.checkpoint(layer, x)
    g.randn(4)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert g.offset == 16
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum().backward()


def test_torch_is_left_alone():
    state = torch.get_rng_state()
    with torch.inference_mode():
        z = replay.Generator(-1, gpu="T4").randn(())
    assert z == replay.Generator(2**64 - 1, gpu="T4").randn(1)[0]
    assert torch.equal(torch.get_rng_state(), state)


STATE = {"version": 1, "seed": 42, "offset": 4, "sm_count": 40, "max_threads_per_sm": 1024}
PICKLE = (
    b"cfastnoise.replay\nGenerator\n)\x81(dVversion\nI1\nsVseed\nI42\nsVoffset\nI4\n"
    b"sVsm_count\nI40\nsVmax_threads_per_sm\nI1024\nsb."
)


def test_stored_state():
    g, loaded = replay.Generator(42, gpu="T4"), replay.Generator(0, gpu="L4")
    g.randn(4)
    assert g.state_dict() == STATE
    loaded.load_state_dict(STATE)
    for each in (loaded, pickle.loads(PICKLE), pickle.loads(pickle.dumps(g)), copy.copy(g), g):
        assert each.randn(4).tolist() == pytest.approx([0.1391, -0.1082, -0.7174, 0.7566], abs=6e-5)


@pytest.mark.parametrize(
    "state",
    [None, STATE | {"version": 2}, STATE | {"sm_count": 0}, fastnoise.Generator(0).state_dict()],
)
def test_bad_state_changes_nothing(state):
    g = replay.Generator(7, gpu="L4")
    before = g.state_dict()
    with pytest.raises((TypeError, ValueError)):
        g.load_state_dict(state)
    assert g.state_dict() == before


def test_a_worker_that_draws_from_the_parents_generator_raises(monkeypatch):
    g = fastnoise.replay.Generator(0, "T4")
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", object())
    with pytest.raises(RuntimeError, match="made in the worker"):
        g.randn(1)
