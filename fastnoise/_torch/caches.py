"""What torch's caches of compiled graphs are told about fastnoise.

These functions are for the time when Dynamo traces a draw, and last until that graph is compiled.
The setting that they change is part of the graph's key on disk.
"""

import contextlib
import sys
from typing import Any
from unittest import mock

import torch

from .. import __version__
from .names import TESTED, missing, private

_EFFECTS = "torch.ops.higher_order.with_effects"
_SETTING = "unsafe_marked_cacheable_functions"
_STATE = "torch._dynamo.symbolic_convert:tls"
_NEEDED = f"torch._inductor.config:{_SETTING}", "torch._dynamo:callback_handler.end_callbacks"
_REFUSES_EFFECTS = TESTED and torch.__version__ < "2.16"

_marked: set[str] = set()  # For the graph that is being compiled. Dynamo takes one at a time.
_ever_marked: set[str] = set()
_undo = contextlib.ExitStack()


def add_version() -> None:
    """Another release may trace the same operator in another way."""
    if _is_dynamo_tracing():
        add_to_key("fastnoise")


def allow_our_effects() -> None:
    """Before torch 2.16 the caches refuse every graph with an effect. They may keep ours.

    Another library's operator may have changed its gradient, which the graph's key would not show.
    """
    if not _REFUSES_EFFECTS or _EFFECTS in _marked or not _is_dynamo_tracing():
        return
    add_to_key(_EFFECTS)
    from torch._higher_order_ops import effects
    from torch._inductor import config

    handle = effects.handle_effects

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not any(getattr(each, "namespace", None) == "fastnoise" for each in args):
            marks = getattr(config, _SETTING)
            setattr(config, _SETTING, {name: marks[name] for name in marks if name != _EFFECTS})
        return handle(*args, **kwargs)

    _undo.enter_context(mock.patch.object(effects, "handle_effects", watched))


def add_to_key(name: str) -> None:
    """The setting may hold for this thread alone, so only its own value says what it has."""
    from torch._dynamo.callback import callback_handler
    from torch._inductor import config

    if _unmark not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_unmark)
    _marked.add(name)
    if name not in (marks := getattr(config, _SETTING)):
        _ever_marked.add(name)
        setattr(config, _SETTING, marks | {name: __version__})


def _unmark(*_: object) -> None:
    """A strict export does not call this, so it also meets what another graph or thread left."""
    from torch._inductor import config

    _marked.clear()
    _undo.close()
    marks = getattr(config, _SETTING).items()
    kept = {
        name: value for name, value in marks if name not in _ever_marked or value != __version__
    }
    setattr(config, _SETTING, kept)


def _is_dynamo_tracing() -> bool:
    """Once it has handed its graph on, that graph's key has been computed."""
    if "torch._dynamo" not in sys.modules or missing("", _STATE, *_NEEDED):  # It is slow to import.
        return False
    translator = getattr(private(_STATE, ""), "current_tx", None)
    return translator is not None and not translator.output.should_exit
