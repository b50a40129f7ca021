"""Where a DataLoader hands its batches to the program."""

from typing import Any

from .names import needs, private

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"


@needs("a trace", f"{_ITERATOR}._next_index")
def loader_iterator() -> Any:
    """The base class of DataLoaders' iterators. Workers start just after its `__init__(loader)`.

    Its `_next_index()` takes a batch's indices from the sampler.
    """
    return private(_ITERATOR, "a trace")
