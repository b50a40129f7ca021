"""Fast Gaussian noise for PyTorch, with the same bits on every GPU and CPU.

A seed names an endless array of random numbers, and a draw copies a window of it.
"""

import inspect as _inspect
import sys as _sys
from importlib.util import find_spec as _find_spec

__version__ = "2.0.0"

from . import _cli

# Python imports a package before its __main__, and a program under `run` imports torch itself.
if _cli.needs_no_torch():
    _sys.exit(_cli.main())

if _find_spec(f"{__name__}._C") is None:
    raise ImportError(
        f"the fastnoise in {__path__[0]} has not been built; after `pip install .`, start Python"
        " outside the clone, or else install with `pip install --editable .`"
    )

from . import data, distributions, nn, replay
from ._backends import use_backend
from ._checkpoint import checkpoint
from ._install import install, uninstall
from ._install.per_sample import per_sample
from ._keys.generator import Generator
from ._operations.attention import scaled_dot_product_attention
from ._operations.bernoulli import bernoulli_
from ._operations.counts import binomial, poisson
from ._operations.dropout import dropout
from ._operations.exponential import exponential_
from ._operations.gamma import beta, dirichlet, gamma
from ._operations.integers import randint, randint_like
from ._operations.multinomial import multinomial
from ._operations.normal import add_normal_, normal_, randn, randn_like
from ._operations.permutation import randperm
from ._operations.rounding import add_stochastic_, copy_stochastic_
from ._operations.sums import add_normal_sum_
from ._operations.truncated import trunc_normal_
from ._operations.uniform import rand, rand_like, uniform_
from ._patch import patch
from ._perturbed import perturbed
from .distributions import Normal

__all__ = [
    "Generator",
    "Normal",
    "add_normal_",
    "add_normal_sum_",
    "add_stochastic_",
    "bernoulli_",
    "beta",
    "binomial",
    "checkpoint",
    "copy_stochastic_",
    "data",
    "dirichlet",
    "distributions",
    "dropout",
    "exponential_",
    "gamma",
    "install",
    "multinomial",
    "nn",
    "normal_",
    "patch",
    "per_sample",
    "perturbed",
    "poisson",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "replay",
    "scaled_dot_product_attention",
    "trunc_normal_",
    "uniform_",
    "uninstall",
    "use_backend",
]

# Free-threaded Python turns its GIL on to load the extension, unless it is told not to.
if not getattr(_sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "fastnoise needs the GIL, without which two threads could draw the same numbers;"
        " start Python without PYTHON_GIL=0 or -X gil=0"
    )

# Pickles name the public path, so the files are free to move.
for _function in filter(_inspect.isfunction, map(globals().get, __all__)):
    _function.__module__ = __name__

# Pickles from release 1.0.0 name these modules, which are gone. What they held is public here.
_MOVED = {
    "_draws": __name__,
    "_generator": __name__,
    "_normal": distributions.__name__,
    "_multivariate_normal": distributions.__name__,
}
_sys.modules.update({f"{__name__}.{old}": _sys.modules[new] for old, new in _MOVED.items()})
