"""Describes the public names, commands and operators, and says which changes break a caller."""

import contextlib
import importlib
import inspect
import io
import pkgutil
import re
import runpy
from unittest import mock

import torch

import fastnoise

PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def public_names():
    """Each as "module:" or "module:name". What a class inherits from torch is left to torch."""
    found = (f"fastnoise.{module.name}" for module in pkgutil.iter_modules(fastnoise.__path__))
    for module in ["fastnoise", *(name for name in found if "._" not in name)]:
        yield f"{module}:"
        for name in importlib.import_module(module).__all__:
            yield f"{module}:{name}"
            value = pkgutil.resolve_name(f"{module}:{name}")
            if inspect.isclass(value) and value.__module__.startswith(module):
                own = {m for base in value.__mro__ if _ours(base) for m in vars(base)}
                members = sorted(m for m in own if m in PROTOCOLS or not m.startswith("_"))
                yield from (f"{module}:{name}.{member}" for member in members)


def _ours(cls):
    return cls.__module__.split(".")[0] == "fastnoise"


def description(value):
    if inspect.ismodule(value):
        return {"has": value.__all__}
    if inspect.isclass(value):
        return {"has": [f"base {base.__name__}" for base in value.__mro__ if not _ours(base)]}
    if not callable(value) or isinstance(value, property):
        read_only = type(value) is property and value.fset is None
        return {"has": ["get"] if read_only else ["get", "set"]}
    parameters = inspect.signature(getattr(value, "fn", value)).parameters  # Triton keeps it in fn.
    return {
        "parameters": [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in parameters.values()
        ]
    }


def breaks(old, new):
    """What a caller could rely on in the description `old`, and cannot in `new`."""
    problems = [f"{item} is gone" for item in old.get("has", ()) if item not in new.get("has", ())]
    if "parameters" not in old:
        return problems
    if "parameters" not in new:
        return ["it is no longer a function"]
    unmatched = dict(enumerate(new["parameters"]))
    for place, (name, kind, default) in enumerate(old["parameters"]):
        serving = (
            at
            for at, (new_name, new_kind, new_default) in unmatched.items()
            if (new_kind == kind or (new_kind == "POSITIONAL_OR_KEYWORD" and kind not in VARIADIC))
            and (at == place or kind not in (*POSITIONAL, "VAR_POSITIONAL"))
            and (new_name == name or kind in ("POSITIONAL_ONLY", *VARIADIC))
            and default in (None, new_default)
        )
        if unmatched.pop(next(serving, None), None) is None:
            problems.append(f"{name} is gone, has moved, or has another default")
    required = (p[0] for p in unmatched.values() if p[2] is None and p[1] not in VARIADIC)
    return problems + [f"{name} is new and has no default" for name in required]


def command_line(*arguments):
    """The exit status and the output of `python -m fastnoise`, run in this process."""
    status, output = 0, io.StringIO()
    with mock.patch("sys.argv", ["fastnoise", *arguments]), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("fastnoise", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def commands():
    """The flags of each command, and under "" those that may come before it."""
    names = re.findall(r"^    (\w+) ", command_line("--help")[1], re.M)
    helps = {name: command_line(*name.split(), "--help")[1] for name in ["", *names]}
    return {name: sorted(set(re.findall(r"(?<!\w)--?\w[\w-]*", helps[name]))) for name in helps}


def operators():
    schemas = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in schemas if schema.name.startswith("fastnoise::"))
