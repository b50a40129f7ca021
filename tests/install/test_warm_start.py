"""A second launch finds its compiled graphs on disk, and never those of the other kind."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, torch, fastnoise
from torch._dynamo.utils import counters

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


def test_a_second_launch_compiles_nothing(tmp_path):
    def launch():
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))

    # Without install, Inductor has noise of its own.
    assert launch() == [[True, 0], [False, 0], [True, 0]]
    assert launch() == [[True, 1], [False, 1], [True, 1]]
