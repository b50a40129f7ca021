"""The commands that inspect this machine. Each returns a report, and the same as text."""

import platform
import warnings
from importlib import metadata, util
from typing import Any

import torch
from tqdm import tqdm

from .. import __version__, _backends
from .._backends import cpu
from .._backends.job import DTYPE_CODES, Variant
from .._engine.shortcut import WAY
from .._operations.normal import NORMAL
from .._stream import VERSION
from . import answers, timing

Report = dict[str, Any]


def _devices() -> list[torch.device]:
    found = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        found += [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    return found


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    name = getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)
    return str(name(device))


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Report:
    return {
        "fastnoise": __version__,
        "stream": VERSION,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": _installed("triton"),
    }


def _choice(device: torch.device) -> Report:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The reasons are reported below.
            name, _ = _backends.choose(
                device, Variant(NORMAL.code, DTYPE_CODES[torch.float32], True)
            )
    except RuntimeError as error:
        return {"backend": None, "why": str(error)}
    failed = [f"{n} failed: {why}" for (n, d), why in _backends.failures.items() if d == device]
    if _backends.forced.get() != "auto":
        why = f"{_backends.forced.get()} is forced"
    elif device.type == "cpu":
        why = "the widest instructions that this CPU has"
    elif name.startswith("cpu"):
        why = "no GPU back end serves it, so it is filled on the CPU and copied"
    else:
        why = "the first choice that compiled and matched the CPU"
    return {"backend": name, "why": "; ".join([why, *failed])}


def _way() -> Report:
    """How a small draw talks to torch, which decides its cost."""
    if WAY.exports:
        keys = " and its generator's layout" * WAY.twister
        return {"way": "direct", "why": f"this torch was tested, so its symbols{keys} are used"}
    if WAY.dlpack:
        return {"way": "methods", "why": "this torch was not tested, so small draws are slower"}
    return {"way": "python", "why": "this torch lacks a name, so small draws are far slower"}


def info() -> tuple[Report, list[str]]:
    devices = [{"device": str(d), "name": _name(d), **_choice(d)} for d in _devices()]
    text = [f"{name:10} {version}" for name, version in _versions().items() if version]
    text.append("calls      {way} ({why})".format(**_way()))
    text += ["{device} ({name}): {backend} ({why})".format(**device) for device in devices]
    ok = all(device["backend"] for device in devices)
    return {"ok": ok, "versions": _versions(), "calls": _way(), "devices": devices}, text


def _present(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return [f"cpu-{path}" for path in cpu.PATHS]
    names = _backends.candidates(device)
    return [*(n for n in names if n != "triton" or util.find_spec("triton")), "cpu"]


def _passed(check: Report) -> str:
    skipped = " and ".join(check["skipped"])
    return f"ok (skipped {skipped}, which this device cannot hold)" if skipped else "ok"


def verify() -> tuple[Report, list[str]]:
    pairs = [(device, name) for device in _devices() for name in _present(device)]
    fields, checks = {1: "digest", 2: "digest_2", 3: "digest_3", 4: "digest_4"}, []
    draws = sum(map(len, answers.LONG_DRAWS.values()))
    with tqdm(total=len(pairs) * draws, leave=False, disable=None) as bar:
        for device, name in pairs:
            bar.set_description(f"{device} {name}")
            check: Report = {"device": str(device), "backend": name, "skipped": []}
            check |= dict.fromkeys(fields.values())
            problems = []
            try:
                if not answers.has_float64(device):
                    check["skipped"] = ["float64", "complex128"]
                with _backends.use_backend(name):
                    for part, field in fields.items():
                        if wrong := answers.wrong_answers(device, part):
                            problems.append(f"{len(wrong)} known answers differ, first {wrong[0]}")
                        check[field] = answers.digest(device, bar.update, part)
                        if check[field] != answers.expected_digest(part):
                            problems.append(f"the {field} is {check[field]}")
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}")
            checks.append({**check, "problem": problems[0] if problems else None})
    ok = not any(check["problem"] for check in checks)
    text = [f"{c['device']:8} {c['backend']:13} {c['problem'] or _passed(c)}" for c in checks]
    digests = {field: checks[0][field] if ok else None for field in fields.values()}
    for part in (4, 3, 2) if ok else ():  # Scripts count from the last line, so new ones go first.
        text.append(f"fastnoise stream {VERSION} part {part} sha256 {digests[fields[part]]}")
    text.append(
        f"fastnoise stream {VERSION} " + (f"sha256 {digests['digest']}" if ok else "FAILED")
    )
    return {"ok": ok, "stream": VERSION, **digests, "checks": checks}, text


def bench() -> tuple[Report, list[str]]:
    # One device of each kind.
    devices = list({_name(device): device for device in reversed(_devices())}.values())[::-1]
    work = [(case, device) for device in devices for case in timing.cases(device)]
    rows = [timing.compare(*each) for each in tqdm(work, leave=False, disable=None)]
    text = [f"{'device':8} {'case':46} {'torch':>13} {'fastnoise':>13} {'ratio':>7}"]
    for row in rows:
        times = "{torch_us:10.1f} us {fastnoise_us:10.1f} us {ratio:6.2f}x"
        result = "FAILED: {problem}" if row["problem"] else times
        text.append(("{device:8} {case:46} " + result).format(**row))
    ok, threads = not any(row["problem"] for row in rows), torch.get_num_threads()
    report = {"ok": ok, "versions": _versions(), "threads": threads, "results": rows}
    return report, [*text, f"Medians; CPU threads: {threads}."]
