"""torch's recurrent layers under `install`. cuDNN would drop out between them by itself."""

import contextvars
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .._keys.threads import batch_along, per_thread
from .._torch import dispatcher
from .._torch.dispatcher import Kernel

_COPIES = "RNN module weights are not part of"
# Inside per_sample: the input of the layer that is running, if it is packed.
packed: contextvars.ContextVar[PackedSequence | None] = contextvars.ContextVar(
    "packed", default=None
)


def kernel(operator: Any, original: Kernel) -> Kernel:
    names = dispatcher.parameters(operator)
    rate, train = names.index("dropout"), names.index("train")

    def kernel(dispatch_keys: Any, *args: Any) -> Any:
        # On the CPU, torch goes a layer at a time already. But it does not say where the batch is.
        if (args[0].is_cpu and per_thread.batch is None) or not (args[train] and args[rate]):
            return original(dispatch_keys, *args)
        return by_layer(operator, dict(zip(names, args, strict=True)))

    return kernel


def by_layer(operator: Any, given: dict[str, Any]) -> tuple[Tensor, ...]:
    """The masks are the CPU's: over (time, batch, features), or over a packed sequence's data."""
    layers, is_lstm = given["num_layers"], not isinstance(given["hx"], Tensor)
    count, directions = len(given["params"]) // layers, 1 + given["bidirectional"]
    if layers == 1:
        return operator(*(given | {"dropout": 0.0}).values())  # type: ignore[no-any-return]
    _hide_warning_of_copies()
    name, batch_first = next(iter(given)), given.get("batch_first", False)
    x, finals = given[name].transpose(0, 1) if batch_first else given[name], []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        weights = given["params"][layer * count : (layer + 1) * count]
        if not given["has_biases"]:
            # cuDNN always reads biases, from just after the weights in their flat buffer. For one
            # layer, torch would let it read the next layer's weights there. Copies get zeros.
            weights = [each.clone() for each in weights]
        one = given | {
            name: _dropout(x, given["dropout"], given.get("batch_sizes")) if layer else x,
            "hx": [each[rows] for each in given["hx"]] if is_lstm else given["hx"][rows],
            "params": weights,
            "num_layers": 1,
            "dropout": 0.0,
        }
        if batch_first:
            one["batch_first"] = False
        x, *final = getattr(torch, operator.overloadpacket.__name__)(*one.values())
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _hide_warning_of_copies() -> None:
    """cuDNN copies a layer's weights, which cannot be helped.

    The filter stays, since each change of the filters makes Python show all warnings once more.
    """
    if getattr(warnings.filters and warnings.filters[0][1], "pattern", None) != _COPIES:
        warnings.filterwarnings("ignore", _COPIES, module=__name__)


def _dropout(x: Tensor, p: float, batch_sizes: Tensor | None) -> Tensor:
    if per_thread.batch is None:
        return torch.dropout(x, p, True)
    with batch_along(1):
        if batch_sizes is None:
            return torch.dropout(x, p, True)
        padded, lengths = pad_packed_sequence(PackedSequence(x, batch_sizes))
        if (given := packed.get()) is None:
            raise RuntimeError(
                "inside fastnoise.per_sample, the order of this packed batch is unknown; call the"
                " recurrent module itself, and not its forward"
            )
        if given.sorted_indices is None:
            dropped = torch.dropout(padded, p, True)
        else:
            dropped = torch.dropout(padded[:, given.unsorted_indices], p, True)[
                :, given.sorted_indices
            ]
        return pack_padded_sequence(dropped, lengths).data
