"""What becomes of each operator that torch tags as random. docs/install.md has the same table."""

import enum

from .draws import DRAWS


class Kind(enum.Enum):
    OURS = enum.auto()
    FALLBACK = enum.auto()  # torch's CPU kernel, seeded from one key.
    COMPOSITE = enum.auto()  # It draws only by calling others.
    NO_DRAW = enum.auto()
    WARNS = enum.auto()


_DROPOUT = "dropout", "dropout_"
_FALLBACK = "_sample_dirichlet _standard_gamma binomial cauchy_ geometric_ log_normal_ poisson"
# These stand for all their overloads that are not named above.
_COMPOSITE = """
    _sample_dirichlet _scaled_dot_product_attention_math _standard_gamma alpha_dropout
    alpha_dropout_ bernoulli binomial cauchy exponential feature_alpha_dropout
    feature_alpha_dropout_ feature_dropout feature_dropout_ geometric gru log_normal lstm
    native_dropout normal normal_functional poisson rand rand_like randint randint_like randn
    randn_like random randperm rnn_relu rnn_tanh rrelu rrelu_ rrelu_with_noise_functional
    scaled_dot_product_attention uniform
"""
# Some refuse dropout, and some repeat in backward what a forward kernel drew.
_NO_DRAW = """
    _cudnn_attention_backward _cudnn_attention_forward_no_dropout_inplace _cudnn_init_dropout_state
    _flash_attention_forward_no_dropout_inplace _fused_sdp_choice _nested_tensor_softmax_with_shape
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention_for_cpu
"""


def kind_of(name: str) -> Kind:
    """Whatever is not known to be safe warns, and so does an operator that a newer torch adds."""
    name = name.removeprefix("aten::")
    if name in DRAWS or name in _DROPOUT:
        return Kind.OURS
    if name in _FALLBACK.split():
        return Kind.FALLBACK
    packet = name.partition(".")[0]
    if packet in _COMPOSITE.split():
        return Kind.COMPOSITE
    return Kind.NO_DRAW if packet in _NO_DRAW.split() else Kind.WARNS
