"""The class that a parameter has inside `perturbed`. torch.compile traces this file."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.modules import as_plain_tensors
from .._torch.stack import is_called_by_torch
from .._torch.stand_ins import stand_in
from .._torch.tensors import is_dtensor
from .._torch.tracing import in_compiler
from .noise import Noise, with_noise

# These need no values, or need the parameter itself. A name that is missing here only costs time.
_NO_VALUES = frozenset(
    """
    __len__ _is_view backward dim element_size empty_like get_device grad is_complex is_conj
    is_contiguous is_floating_point is_inference is_neg is_pinned ndimension nelement new_empty
    new_full new_ones new_zeros numel ones_like register_hook register_post_accumulate_grad_hook
    requires_grad_ size storage_offset stride zeros_like
    """.split()  # noqa: SIM905
)
_VIEWS = "T", "mT", "H", "mH", "real", "imag"  # The attributes that have values, besides `data`.
_WRITES = tuple(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow")
)
_UNREACHED = (
    "fastnoise.perturbed cannot reach code that ignores __torch_function__, such as a C++"
    " extension, TorchScript, torch.tensor(weight) or a torch.func transform of the weight; pass"
    " weight.clone()"
)
_in_state_dict = contextvars.ContextVar("in_state_dict", default=False)


class Noisy:
    fastnoise_noise: Noise

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, f"{func.__name__}"  # Dynamo folds an f-string.
        if name in ("__get__", "__set__"):
            attribute = f"{func.__self__.__name__}"
            is_plain = attribute != "data" and attribute not in _VIEWS
            name = "detach" if (name, attribute) == ("__get__", "data") else name
        else:
            is_plain = name in _NO_VALUES or func is with_noise
        if not is_dynamo_compiling() and not is_plain:
            is_plain = in_compiler()
            # These only tell tensors apart, as when a library looks for tied weights.
            if name == "data_ptr" and (is_plain or is_called_by_torch()):
                return args[0].fastnoise_noise.real.data_ptr()
            if name == "untyped_storage" and not is_plain:
                return args[0].fastnoise_noise.real.untyped_storage()
            if not is_plain and name in ("detach", "data_ptr"):
                return _alias(args[0]) if name == "detach" else _address(args[0])
        if is_plain:
            with as_plain_tensors():
                return func(*args, **kwargs)
        _check_reads_only(name, args, kwargs)
        return func(*_noisy(args), **{key: _noisy(value) for key, value in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError("a weight cannot be saved inside fastnoise.perturbed; save a state_dict")

    def __deepcopy__(self, memo: Any) -> Any:
        raise RuntimeError("a weight cannot be copied inside fastnoise.perturbed; call clone()")


def _noisy(value: Any) -> Any:
    if isinstance(value, Noisy):
        return value.fastnoise_noise.added_to(value)  # type: ignore[arg-type]
    if type(value) in (list, tuple):
        return type(value)([_noisy(each) for each in value])
    return value


def _check_reads_only(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    operator = name.partition(".")[0]  # An overload's name follows a dot.
    is_inplace = operator.endswith("_") and not operator.endswith("__")
    written: list[Any] = [kwargs.get("out")]
    if is_inplace or name == "__set__" or name in _WRITES or kwargs.get("inplace"):
        written.append(args[0] if args else kwargs.get("tensor"))
    for each in written:
        if any(isinstance(t, Noisy) for t in (each if type(each) in (list, tuple) else [each])):
            raise RuntimeError(
                f"inside fastnoise.perturbed a weight cannot be written, as by {name}; update it"
                " after the block"
            )


def _alias(weight: Any) -> Tensor:
    """What `detach` gives. It shares the real memory, and so must be noisy and unwritable too."""
    alias: Tensor = weight.fastnoise_noise.real.detach()
    if not _in_state_dict.get():
        adopt(alias, weight.fastnoise_noise)
    return alias


def _address(weight: Any) -> int:
    """For another library's kernel, which may run at any time. So the copy outlasts the call."""
    kept, name = weight.fastnoise_noise.block.kept, id(weight.fastnoise_noise)
    if name not in kept:
        kept[name] = _noisy(weight).detach()
    return int(kept[name].data_ptr())


def adopt(weight: Any, noise: Noise) -> None:
    """Makes it noisy until the block ends.

    Meanwhile only `noise.real` leads to its memory, so code that passes its class by cannot
    silently read the real values. FSDP2 itself has to read its shards and their casts.
    """
    kind: Any = type(weight)
    reference, real = weakref.ref(weight), weight.data
    is_hidden = real.numel() and not is_dtensor(real) and noise.shard is None

    def restore() -> None:
        if (alive := reference()) is not None:
            alive.__class__ = kind
            del alive.fastnoise_noise
            if is_hidden:
                alive.data = real

    if is_hidden:
        weight.data = stand_in(real, _UNREACHED)
    weight.fastnoise_noise, weight.__class__ = noise._replace(real=real), _noisy_class(kind)
    noise.block.adopted.append(restore)


@functools.cache
def _noisy_class(kind: type) -> type:
    """One for each, so that compiled code meets the same class in every block."""
    return type(kind)(kind.__name__, (Noisy, kind), {})


def keep_out_of_state_dict(undo: contextlib.ExitStack, modules: Iterable[nn.Module]) -> None:
    """Until `undo` closes, the `state_dict` of each module gives the real weights.

    Hooks would not do: none is called after an exception, and they are slow to register.
    """
    originals = [(each, vars(each).get("state_dict")) for each in modules]

    def restore() -> None:
        for each, original in originals:
            vars(each).pop("state_dict", None)
            if original is not None:
                vars(each)["state_dict"] = original

    undo.callback(restore)
    for each, _ in originals:
        vars(each)["state_dict"] = functools.partial(_with_real_weights, each.state_dict)


def _with_real_weights(state_dict: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _in_state_dict.set(True)
    try:
        return state_dict(*args, **kwargs)
    finally:
        _in_state_dict.reset(token)
