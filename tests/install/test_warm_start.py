"""A second launch finds its compiled graphs on disk, and never those of the other kind."""

import json
import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import json, sys, torch, fastnoise
from torch._dynamo.utils import counters

if sys.argv[1:]:
    fastnoise._torch.caches.__version__ = fastnoise._install.__version__ = "99.0"

def step(x):
    return torch.nn.functional.dropout(x) * torch.rand_like(x)

def own(x):
    return fastnoise.dropout(x, generator=fastnoise_generator) * fastnoise.rand_like(x)

def run(function):
    global fastnoise_generator
    fastnoise_generator, x = fastnoise.Generator(1), torch.ones(50, requires_grad=True)
    counters.clear(), torch.manual_seed(0)
    (y := function(x)).sum().backward()
    return y.tolist(), x.grad.tolist()

found = []
for install, function in ((True, step), (False, step), (False, own)):
    fastnoise.install() if install else fastnoise.uninstall()
    is_eager = run(function) == run(torch.compile(function))
    found.append([is_eager, counters["aot_autograd"]["autograd_cache_hit"]])
print(json.dumps(found))
"""


# Another library's operator, which has an effect, and a gradient that differs between launches.
FOREIGN = """
import sys, torch, fastnoise

@torch.library.custom_op("other::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

copy.register_fake(torch.empty_like)
copy.register_autograd(lambda _, grad: grad * int(sys.argv[1]))
copy.register_effect(torch._library.effects.EffectType.ORDERED)
gradients = []
for step in (lambda x: copy(x) + fastnoise.rand_like(x), lambda x: copy(x) + 1):
    torch.compile(step)(x := torch.ones((), requires_grad=True)).backward()
    gradients.append(x.grad.item())
print(gradients)
"""


# A library that changes an operator's gradient sets a new tag, so that no old graph is used.
TAGGED = """
import sys, torch, fastnoise

fastnoise.install()
torch.compiler.config.cache_key_tag = sys.argv[1]

@torch.library.custom_op("other::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

copy.register_fake(torch.empty_like)
copy.register_autograd(lambda _, grad: grad * int(sys.argv[1]))
step = torch.compile(lambda x: copy(x) + torch.rand_like(x))
step(x := torch.ones((), requires_grad=True)).backward()
print(x.grad.item())
"""


def launch(folder, program, *arguments):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", program, *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def test_a_second_launch_compiles_nothing_but_another_release_does(tmp_path):
    # Without install, Inductor has noise of its own.
    assert launch(tmp_path, PROGRAM) == [[True, 0], [False, 0], [True, 0]]
    assert launch(tmp_path, PROGRAM) == [[True, 1], [False, 1], [True, 1]]
    assert launch(tmp_path, PROGRAM, "later") == [[True, 0], [False, 1], [True, 0]]


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch itself caches such a graph")
def test_another_librarys_effects_stay_out_of_the_cache(tmp_path):
    assert [launch(tmp_path, FOREIGN, factor) for factor in "23"] == [[2, 2], [3, 3]]


def test_a_tag_that_is_set_after_install_keeps_old_graphs_out(tmp_path):
    assert [launch(tmp_path, TAGGED, factor) for factor in "23"] == [2, 3]
