"""Where a DataLoader hands its batches to the program."""

from typing import Any

from .names import needs, private

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"


@needs("a trace", _ITERATOR)
def loader_iterator() -> Any:
    """The base class of DataLoaders' iterators. Workers start just after its `__init__(loader)`."""
    return private(_ITERATOR, "a trace")
