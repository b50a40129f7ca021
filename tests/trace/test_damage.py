"""A damaged trace is never taken for a verdict, and a trace that fails never stops the program."""

import json
import os
import random
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._cli import main
from fastnoise._trace.compare import compare
from tests.trace.test_diff import steps


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "is not a folder"),
        (b"", "holds no trace"),
        (b"\xff\x00", "is not a fastnoise trace"),
        (b'{"loss": 1}\n', "is not a fastnoise trace"),
        (b"[1]\n", "is not a fastnoise trace"),
        (b'{"fastnoise trace": 3}\n', "upgrade fastnoise"),
        (b'{"fastnoise trace": 1}\n{"draw": 1}\n', "is damaged"),
        (b'{"fastnoise trace": 1}\nrubbish\n', "is damaged"),
    ],
)
def test_what_is_not_a_trace(traced, tmp_path, capsys, content, text):
    if content is not None:
        (tmp_path / "bad").mkdir()
        (tmp_path / "bad/main.jsonl").write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        main(["diff", str(traced(steps)), str(tmp_path / "bad")])
    assert (stop.value.code, text in capsys.readouterr().err) == (2, True)


def program():
    torch.randn(2), np.random.rand(), fastnoise.gamma(2.0), torch.poisson(torch.ones(2))


def test_any_changed_byte_is_damage_and_a_shortened_file_has_broken_off(traced):
    good, bad = traced(program), traced(program)
    data, chance = (file := bad / "main.jsonl").read_bytes(), random.Random(0)
    start = data.index(b"\n") + 1
    for place in range(start, len(data) - 1):
        file.write_bytes(data[:place])
        found = compare([good, bad])
        assert (found.difference, len(found.cut)) == (None, 1)
        # A draw's source line is not compared, so one that is still text has done no harm.
        is_in_at = b', "at": "' in data[data.rindex(b"\n", 0, place) : place]
        others = b"\0\t\n\xff" + b'019 ",]}x' * (not is_in_at)
        byte = chance.choice(others.replace(data[place : place + 1], b""))
        file.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
        with pytest.raises(ValueError, match="is damaged"):
            compare([good, bad])


def test_lines_that_were_lost_repeated_or_added_are_damage(traced):
    good, bad = traced(program), traced(program)
    header, first, *rest = (file := bad / "main.jsonl").read_bytes().splitlines(keepends=True)
    for lines in ([], [first] * 2, [first, b"\n"]):
        file.write_bytes(b"".join([header, *lines, *rest]))
        with pytest.raises(ValueError, match="is damaged"):
            compare([good, bad])
    for tail in (first, rest[-1], b"{", b"\0"):
        file.write_bytes(b"".join([header, first, *rest, tail]))
        with pytest.raises(ValueError, match="is damaged"):
            compare([bad, bad])
    # A copy may have other paths and other line endings.
    copy = b"".join([header, first, *rest]).replace(b"test_damage", b"\\u00e9")
    file.write_bytes(copy.replace(b"\n", b"\r\n"))
    found = compare([good, bad])
    assert (found.draws, found.difference, found.cut) == (3, None, [])


@pytest.mark.parametrize("name", ["main", "main-child"])
def test_a_field_of_the_wrong_type_is_damage_wherever_it_is(traced, name):
    """These files have no checksum, as in a killed run. The first draw differs already."""
    good, bad = traced(torch.rand, 1), traced(program)
    header, *records = map(json.loads, (bad / "main.jsonl").read_text().splitlines())
    others = [{"setting": {}}, {"uncovered": ""}, {"pending": {}}, {"delivered": 0}]
    others += [{"block": {"seed": 0, "step": 0, "ids": [0]}}, {"indices": 0}]
    for record in [header, *records[1:], *others]:
        for field in record:
            for value in ([[]], {"numpy": []}, float("nan"), -1.5):
                changed = record | {field: value}
                lines = [changed] if record is header else [header, records[0], changed]
                (bad / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
                with pytest.raises(ValueError, match=r"is damaged|is not a fastnoise trace"):
                    compare([good, bad])


def test_memory_is_bounded_whatever_a_file_holds(traced):
    good, bad = traced(program), traced(program)
    header = (file := bad / "main.jsonl").read_bytes().splitlines(keepends=True)[0]
    for line in (b"{" * 2**26, b'{"end": ' + b"[" * 2**20 + b"\n"):
        file.write_bytes(header + line)
        tracemalloc.start()
        with pytest.raises(ValueError, match="is damaged"):
            compare([good, bad])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**25
    file.write_bytes(header + b"".join(b'{"uncovered": "%d"}\n' % n for n in range(999)))
    assert len(compare([good, bad]).uncovered) == 100


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_any_name_of_a_folder_can_be_printed(traced, tmp_path):
    names = [tmp_path / os.fsdecode(name) for name in (b"{0}%s[\xff", "\u00e9\n{run".encode())]
    traced(steps).rename(names[0]), traced(torch.rand, 1).rename(names[1])
    (names[0] / "main-child.jsonl").touch(), (names[1] / "main-child.jsonl").touch()
    for encoding in ("ascii", "utf-8"):
        command = [sys.executable, "-m", "fastnoise", "diff", *names]
        done = subprocess.run(
            command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": encoding}
        )
        assert (done.returncode, done.stderr) == (1, b"")
        assert b"The trace in " + os.fsencode(tmp_path) + b"/{0}%s[\\udcff ends" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("room", [100, 700, 3000])
def test_a_full_disk_ends_the_trace_with_one_warning(traced, diff, room):
    """With room for 3000 bytes in each file, only the workers run out."""
    import resource

    def noise(_):
        return [torch.rand(1).item() for _ in range(20)]

    def training(results):
        options = {"num_workers": 2, "collate_fn": noise, "multiprocessing_context": "fork"}
        results += [torch.rand(1).tolist() for _ in range(4)]
        results += DataLoader(range(4), **options)

    def show(message, *_):
        os.write(pipe[1], f"{message}\n".encode())

    whole, pipe = traced(training, want := []), os.pipe()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore"), warnings.filterwarnings("always", "fastnoise")
        warnings.showwarning = show
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            full = traced(training, got := [])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    os.close(pipe[1])
    with open(pipe[0]) as said:
        assert ["so the trace ends here" in line for line in said] == [True]
    assert got == want
    assert diff(whole, full)[0] == diff(full, full)[0] == 3
