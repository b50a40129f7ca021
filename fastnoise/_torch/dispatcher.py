"""What `install` needs of torch's dispatcher: its random operators, and kernels in their way."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from .names import needs, private
from .tracing import uncompiled

Kernel = Callable[..., Any]  # It takes the call's dispatch keys, and then the operator's arguments.
_FEATURE = "install"
_TABLES = [
    f"torch._C:{name}"
    for name in (
        "_dispatch_get_all_op_names",
        "_dispatch_has_kernel_for_dispatch_key",
        "_dispatch_keyset_full_after",
        "_get_operation_overload",
        "DispatchKeySet.raw_repr",
    )
]
_SCHEMA = "torch:ops.aten.randn.default._schema"

# Every call passes this key last, whatever its device, and only factories have a kernel there.
EVERY_DEVICE = "BackendSelect"
# Calls pass this one if a mode is on, or if an argument is a subclass that wraps other tensors.
WRAPPERS = "Python"
# Calls pass this one first inside torch.func, which has a dropout of its own there.
TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
# The function through which a DTensor's factories call torch.rand and torch.randn.
DTENSOR_FACTORY = "torch.distributed.tensor._api:_dtensor_init_helper"
RANDOM_FROM = getattr(torch.ops.aten.random_, "from")  # With -2^63 and None, it gives whole words.
keys_of = private("torch._C:_dispatch_keys", _FEATURE)  # Of a tensor.
_registered: list[Kernel] = []


@needs(_FEATURE, *_TABLES)
@functools.cache
def random_operators() -> dict[str, Any]:
    """Each one that is tagged as random, by its name, such as "aten::normal.Tensor_float"."""
    operators = {}
    for name in torch._C._dispatch_get_all_op_names():
        whole, _, overload = name.partition(".")
        namespace, _, packet = whole.partition("::")
        found: Any = namespace == "aten" and torch._C._get_operation_overload(whole, overload)
        if found and torch.Tag.nondeterministic_seeded in found[2]:
            overloads = getattr(torch.ops.aten, packet)
            operators[name] = getattr(overloads, overload or "default")
    return operators


@needs(_FEATURE, *_TABLES)
def has_kernel(operator: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


@functools.cache
def device_keys() -> list[str]:
    """Those of dense tensors that have values."""
    keys: Any = torch.DispatchKey.__members__
    between = range(int(keys["CPU"]), int(keys["EndOfDenseBackends"]) + 1)
    found = [name for name, key in keys.items() if int(key) in between]
    return [name for name in found if name not in ("Meta", "EndOfDenseBackends")]


class _ReachesDevice(dict[int, bool]):
    def __missing__(self, raw: int) -> bool:
        keys = torch.DispatchKeySet.from_raw_repr(raw) & _below(EVERY_DEVICE)
        self[raw] = keys.highestPriorityTypeId().name in device_keys()
        return self[raw]


# By `keys.raw_repr()`: whether a call goes on to such a key. Sparse, meta and fake tensors do not.
reaches_device = _ReachesDevice()


@functools.cache
def _below(key: str) -> Any:
    return torch._C._dispatch_keyset_full_after(getattr(torch.DispatchKey, key))


@needs(_FEATURE, *_TABLES)
def intercept(
    library: Any, operator: Any, key: str, make: Callable[[Kernel], Kernel], with_keys: bool
) -> None:
    """Registers `make(original)`, where `original` does what torch would have done."""
    found_at = "CPU" if key == IMPLICIT else key
    if key == EVERY_DEVICE and not has_kernel(operator, key):
        below, redispatch = _below(key), operator.redispatch
        kernel = make(lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs))
    else:
        kernel = make(kernel_of(operator, found_at))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, uncompiled(kernel), key, with_keyset=with_keys)
    _registered.append(kernel_of(operator, found_at))


@needs(_FEATURE, "torch.library:Library._destroy")
def unregister(library: Any) -> None:
    """torch frees a kernel even while another thread is running it, so `_registered` keeps each."""
    library._destroy()
    if threading.active_count() == 1:
        _registered.clear()


@needs(_FEATURE, "torch:ops.aten.randn.default._op", "torch:ops.aten.randn._op")
def ways_from_python(operator: Any) -> list[tuple[Any, str]]:
    """The attributes through which Python code calls an operator, each after its owner."""
    packet = operator.overloadpacket
    builtin = [(torch, packet.__name__)] * hasattr(torch, packet.__name__)
    return [(operator, "_op"), (packet, "_op"), *builtin]


def kernel_of(operator: Any, key: str) -> Kernel:
    kernel: Any = torch.library.get_kernel(operator, key)
    return kernel.call_boxed  # type: ignore[no-any-return]


@functools.cache
def on_device(operator: Any, kind: str) -> Callable[..., Any]:
    """torch's kernel for a kind of device. No mode, autograd or kernel of ours sees it called."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, kind.upper()))
    return functools.partial(kernel_of(operator, kind.upper()), keys)


@needs(_FEATURE, "torch:ops.aten.add.Tensor._op_dk")
def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that torch builds from other operators, on any kind of tensor."""
    key = EXPLICIT if has_kernel(operator, EXPLICIT) else f"{EXPLICIT}NonFunctional"
    return operator._op_dk(getattr(torch.DispatchKey, key), *args, **kwargs)


@needs(_FEATURE, _SCHEMA)
@functools.cache
def parameters(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


@needs(_FEATURE, _SCHEMA)
@functools.cache
def written(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


@needs(_FEATURE, _SCHEMA)
def results(operator: Any) -> int:
    return len(operator._schema.returns)


@needs(_FEATURE, _SCHEMA)
def tensor_count(operator: Any) -> int:
    """How many of its arguments are tensors."""
    return sum(str(each.type) == "Tensor" for each in operator._schema.arguments)


def place_of_generator(operator: Any) -> int:
    """A call with more positional arguments than this has given one. Most take it by keyword."""
    return [*parameters(operator), "generator"].index("generator")


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The dispatcher leaves out the last arguments if they have their default values."""
    return dict(zip(parameters(operator), args, strict=False)) | kwargs


@needs(_FEATURE, _SCHEMA)
@functools.cache
def _positional(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [each.name for each in arguments if not each.kwarg_only and each.name != "generator"]


def call(function: Callable[..., Any], operator: Any, given: dict[str, Any]) -> Any:
    """Undoes `by_name`. No keyword may be `self`, and our functions lack some of torch's names."""
    rest = given.copy()
    return function(*[rest.pop(name) for name in _positional(operator) if name in rest], **rest)


@needs("torch's fused attention under install", "torch:ops.aten._fused_sdp_choice")
def fuses_attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether torch gives this call of its attention to a GPU's fused kernel.

    It asks the device's own kernel, which also answers rightly for a fake tensor.
    """
    if (key := query.device.type.upper()) not in ("CUDA", "XPU"):
        return False
    choose, keys = kernel_of(torch.ops.aten._fused_sdp_choice.default, key), keys_of(query)
    return bool(choose(keys, query, *args, **kwargs) != SDPBackend.MATH.value)
