"""torch's private names stay in fastnoise/_torch, and the loss of one is never silent."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastnoise
from fastnoise._torch import twister

PACKAGE = Path(fastnoise.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
STANDARD_LIBRARY = {"_at_fork_reinit", "_config"}  # Of a lock, and of a process.
STACK = {"_getframe", "f_back", "f_code", "f_locals", "currentframe", "extract_stack"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(trees):
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def foreign_names(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr in STACK or (is_private(node.attr) and node.attr not in own):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".split(".")
                yield from filter(is_private, parts)


def test_private_names_and_walks_of_the_stack_are_in_one_place():
    outside = {name: tree for name, tree in TREES.items() if not name.startswith("_torch/")}
    own = {*own_names(outside.values()), *NAMED_TUPLE, *STANDARD_LIBRARY}
    found = {name: set(foreign_names(tree, own)) for name, tree in outside.items()}
    assert {name: names for name, names in found.items() if names} == {}
    assert {"_getframe", "f_back"} <= set(foreign_names(TREES["_torch/stack.py"], own))
    assert "_C" in foreign_names(TREES["_torch/checkpoints.py"], own)


def test_no_module_imports_a_public_name_back_from_the_package():
    """The import linter cannot see this, since it takes the extension for the package."""
    allowed = {"_C", "__version__", *(path.stem for path in PACKAGE.iterdir())}
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if getattr(node, "level", 0) == name.count("/") + 1 and not node.module:
                assert {alias.name for alias in node.names} <= allowed, name


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_name_that_torch_lacks_disables_only_what_needs_it():
    program = Path(__file__).with_name("without_a_name.py")
    output = subprocess.check_output([sys.executable, program], cwd=PACKAGE.parent, timeout=400)
    results = json.loads(output)
    whole = results.pop("")
    assert not any(isinstance(result, str) for result in whole.values()), whole
    assert len(results) > 30
    for name, features in results.items():
        lost = {feature: got for feature, got in features.items() if got != whole[feature]}
        for message in lost.values():
            assert f"fastnoise needs {name.replace(':', '.')} for" in message, (name, lost)
        assert all("every draw" in message for message in lost.values()) or "seed" not in lost
    # The shortcut's names cost only speed.
    assert results["torch._C:TensorBase._cdata"] == whole
    for name, features in {
        "torch._C:_dispatch_get_all_op_names": {"install", "install, compile", "install, dtensor"},
        "torch._library.effects:EffectType.ORDERED": {"compile", "install, compile"},
        "torch.distributed.tensor:DTensor._spec": {"dtensor", "install, dtensor"},
    }.items():
        assert {each for each in whole if results[name][each] != whole[each]} == features
    assert results["torch.nn.init:_calculate_correct_fan"]["init"] != whole["init"]


def test_an_unknown_layout_of_the_cpu_generators_state_raises(monkeypatch):
    state = torch.Generator().manual_seed(7).get_state()
    assert twister.words_of(state)[0] == 7
    twister._check_layout.cache_clear()
    monkeypatch.setattr(twister, "_WORDS", slice(2, 2 + 624))
    with pytest.raises(RuntimeError, match="layout"):
        twister.words_of(state)
