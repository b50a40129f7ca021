"""What becomes of each operator that torch tags as random. docs/install.md has the same table."""

import enum
import fnmatch
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._C import fill_kernel, randperm_kernel
from .._operations.bernoulli import BERNOULLI
from .._operations.counts import POISSON
from .._operations.exponential import EXPONENTIAL
from .._operations.gamma import TORCH_GAMMA
from .._operations.integers import INTEGERS
from .._operations.normal import NORMAL
from .._operations.permutation import SORT_KEYS
from .._operations.uniform import UNIFORM
from . import attention, draws, dropout, recurrent


class Kind(enum.Enum):
    OURS = enum.auto()  # fastnoise makes the draw.
    COMPOSITE = enum.auto()  # It draws only by calling other operators.
    NO_DRAW = enum.auto()
    WARNS = enum.auto()  # It keeps torch's kernel, whose values depend on the device.


class Row(NamedTuple):
    kind: Kind
    draw: Callable[..., Any] | None = None  # From draws.py.
    # Makes a quicker kernel, which tries the shortcut and hands other calls to the one it is given.
    native: Callable[..., Any] | None = None
    sharded: bool = False  # `draw` gives a DTensor's shards the values of the whole tensor.
    traced: bool = False  # A compiler traces into `draw`, which is mostly arithmetic to be fused.
    # Makes the kernel of an operator that torch would take apart before any device saw it.
    composite: Callable[..., Any] | None = None
    # Its Python function is wrapped, since a kernel in the dispatcher would slow every attention.
    is_fused_attention: bool = False
    warning: str = ""


_ours = partial(Row, Kind.OURS, sharded=True)


def _fill(draw: Callable[..., Any], operation: Any, *defaults: Any, reverse: bool = False) -> Row:
    """`defaults` are those of the arguments after the tensor, which the operation takes too."""
    return _ours(draw, partial(fill_kernel, operation, defaults, reverse))


# Each row has patterns for names, and the first that matches counts. "x" is only the default
# overload of x, and "x.*" is all of them.
_ROWS = {
    "normal_": _fill(draws.normal_, NORMAL, 0.0, 1.0, reverse=True),
    "normal.Tensor_* normal.float_Tensor*": _ours(draws.normal),
    "uniform_": _fill(draws.uniform_, UNIFORM, 0.0, 1.0),
    "exponential_": _fill(draws.exponential_, EXPONENTIAL, 1.0),
    "bernoulli_.float": _fill(draws.bernoulli_, BERNOULLI, 0.5),
    "bernoulli_.Tensor": _ours(draws.bernoulli_),
    "bernoulli.out": Row(Kind.OURS, draws.bernoulli_out),
    "random_": _ours(draws.random_from),
    "random_.from": _fill(draws.random_from, INTEGERS, 0, None),
    "random_.to": _ours(draws.random_to),
    "randperm.generator_out": Row(Kind.OURS, draws.randperm, partial(randperm_kernel, SORT_KEYS)),
    "multinomial": _ours(draws.choose, draws.multinomial_kernel),
    "multinomial.out": _ours(draws.choose),
    "dropout dropout_": Row(Kind.OURS, composite=dropout.kernel),
    "scaled_dot_product_attention": Row(Kind.OURS, composite=attention.kernel),
    "gru.* lstm.* rnn_relu.* rnn_tanh.*": Row(Kind.COMPOSITE, composite=recurrent.kernel),
    "native_dropout": _ours(draws.native_dropout, traced=True),
    "rrelu_with_noise rrelu_with_noise.out": Row(Kind.OURS, draws.rrelu, traced=True),
    "rrelu_with_noise_": Row(Kind.OURS, draws.rrelu_, traced=True),
    "_standard_gamma": _ours(draws.standard_gamma, partial(draws.variate_kernel, TORCH_GAMMA)),
    "_sample_dirichlet": _ours(draws.dirichlet),
    "poisson": _ours(draws.poisson, partial(draws.variate_kernel, POISSON)),
    "binomial": _ours(draws.binomial),
    "cauchy_": _ours(draws.cauchy_),
    "geometric_": _ours(draws.geometric_),
    "log_normal_": _ours(draws.log_normal_),
    """
    _sample_dirichlet.* _standard_gamma.* binomial.* cauchy.* geometric.* log_normal.* poisson.*
    _scaled_dot_product_attention_math.* alpha_dropout.* alpha_dropout_.* bernoulli.* exponential.*
    feature_alpha_dropout.* feature_alpha_dropout_.* feature_dropout.* feature_dropout_.*
    native_dropout.* normal.* normal_functional.* rand.* rand_like.* randint.* randint_like.*
    randn.* randn_like.* random.* randperm.* rrelu.* rrelu_.*
    rrelu_with_noise_functional.* uniform.*
    """: Row(Kind.COMPOSITE),
    # Some refuse dropout, and some repeat in backward what a forward kernel drew.
    """
    _cudnn_attention_backward.* _cudnn_attention_forward_no_dropout_inplace.*
    _cudnn_init_dropout_state.* _flash_attention_forward_no_dropout_inplace.* _fused_sdp_choice.*
    _nested_tensor_softmax_with_shape.* _scaled_dot_product_cudnn_attention_backward.*
    _scaled_dot_product_efficient_attention_backward.* _scaled_dot_product_flash_attention_for_cpu.*
    """: Row(Kind.NO_DRAW),
    """
    _cudnn_attention_forward _efficient_attention_forward _flash_attention_forward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention
    """: Row(Kind.WARNS, is_fused_attention=True),
}
_WAYS_OUT = {
    "attention": attention.FUSED,
    "rnn": (
        "dropout inside a fused recurrent kernel depends on the device; use torch.nn's LSTM, GRU or"
        " RNN, which then run a layer at a time"
    ),
}


@functools.cache
def row_of(name: str) -> Row:
    """Whatever is not known to be safe warns, and so does an operator that a newer torch adds."""
    name = name.removeprefix("aten::")
    spellings = name, name if "." in name else f"{name}."
    matches = (
        row
        for patterns, row in _ROWS.items()
        if any(fnmatch.filter(spellings, pattern) for pattern in patterns.split())
    )
    warning = next(
        (text for word, text in _WAYS_OUT.items() if word in name),
        f"aten.{name} is not covered, so its values depend on the device; avoid it, or draw its"
        " noise with another operator",
    )
    return next(matches, Row(Kind.WARNS))._replace(warning=warning)
