"""`python -m fastnoise run` is `python`, but for the draws."""

import json
import os
import random
import signal
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise._cli import main

ROOT = Path(__file__).parents[2]
SHOW = """
import json, sys
import __main__
loaded = "torch" in sys.modules, getattr(sys, "customized", False)
names = __name__, __file__, __package__, sorted(vars(__main__))
print(json.dumps([sys.argv, sys.path, names, loaded, sys.stdin.read()]))
if "fail" in sys.argv:
    raise KeyError("no")
sys.exit(7)
"""
LOADER = """
import json, sys, torch

def draw(_):
    torch.manual_seed(0)
    return torch.randn(3).tolist()

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": draw}
    print(json.dumps([draw(0), *torch.utils.data.DataLoader([0], **options)]))
    sys.exit(7)
"""
# Two ranks, each with a forked and a spawned worker, and with DTensors.
RANK = """
import json, multiprocessing, os
if os.environ["RANK"] == "1":
    import fastnoise  # Here it is fastnoise that imports torch.
import torch

def draw(results):
    torch.manual_seed(0)
    results.put(torch.randn(3).tolist())

def whole_and_sharded(function):
    torch.manual_seed(0)
    whole = function(torch.ones(5, 6))
    torch.manual_seed(torch.distributed.get_rank())  # The first rank's key counts.
    sharded = function(dtensor.ones(5, 6, device_mesh=mesh, placements=[dtensor.Shard(1)]))
    assert torch.equal(sharded.full_tensor(), whole), function

if __name__ == "__main__":
    rank, found = os.environ["RANK"], {}
    context = multiprocessing.get_context("spawn" if rank == "0" else "fork")
    (worker := context.Process(target=draw, args=(results := context.Queue(),))).start()
    found["worker"] = results.get(timeout=200)
    worker.join()

    import torch.distributed.tensor as dtensor
    mesh = dtensor.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    new = dtensor.randn(3, device_mesh=mesh, placements=[dtensor.Shard(0)])
    found["factory"] = new.full_tensor().tolist()
    for function in (
        torch.nn.init.kaiming_uniform_, torch.nn.init.normal_, torch.rand_like, torch.randn_like,
        torch.nn.functional.dropout, torch.Tensor.exponential_, lambda x: torch.bernoulli(x / 2),
        lambda x: torch.randint_like(x, 9), lambda x: torch.native_dropout(x, 0.3, True)[0],
        lambda x: torch.normal(x, 2.0), lambda x: x.multinomial(1),
        *[lambda x: torch.rrelu(-x)] * (torch.__version__ >= "2.14"),  # Older DTensors lack it.
        lambda x: torch.multinomial(x.cumsum(1).sub(4).relu(), 4),
        lambda x: torch.nn.init.uniform_(torch.nn.Parameter(x)),
        lambda x: torch.autograd.grad(torch.dropout(x.requires_grad_(), 0.3, True).sum(), x)[0],
    ):
        whole_and_sharded(function)
    whole_and_sharded(torch.Tensor.log_normal_), whole_and_sharded(torch.poisson)
    try:
        whole_and_sharded(lambda x: x.random_(2**30))
    except RuntimeError as error:
        found["refused"] = str(error)
    with open(f"{rank}.json", "w") as file:
        json.dump(found, file)
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python, or what `fastnoise run` turns into, with no second import of torch."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    (tmp_path / "show.py").write_text(SHOW)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, tmp_path / "site"))))
    monkeypatch.setattr(sys, "orig_argv", ["python", "-um", "fastnoise"])
    monkeypatch.setattr(sys, "argv", ["fastnoise"])

    def execute(_, command, environment=None):
        done = subprocess.run(command, env=environment, input="in", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    monkeypatch.setattr(os, "execve", lambda *call: sys.exit(execute(*call)))
    monkeypatch.setattr(subprocess, "call", lambda c, env: sys.exit(execute(None, c, env)))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: execute(None, [sys.executable, *arguments])


def run(*arguments):
    with pytest.raises(SystemExit) as end:
        main(["run", *arguments])
    return end.value.args


@pytest.mark.parametrize(
    "arguments",
    [
        ["show.py", "--strict", "-h", "--", "a b"],
        ["-m", "show", "-m"],
        ["show.py", "fail"],
        ["-c", "import show"],
        ["no.py"],
    ],
)
def test_it_behaves_as_python_does(python, arguments):
    want = python(*arguments)
    assert want[0] in (7, 1, 2)
    assert "no.py" in arguments or json.loads(want[1])[3] == [False, True]
    assert run(*arguments) == want


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--strict"],
        ["-E", "show.py"],
        ["--seed", "-1", "show.py"],
        ["--trace", "show.py", "x.py"],
    ],
)
def test_bad_usage(python, arguments, capsys):
    assert run(*arguments) == (2,)
    assert "usage: fastnoise run" in capsys.readouterr().err


def test_an_exit_handler_from_before_torchs_import_draws_from_fastnoise(python):
    program = """
import atexit
def draw():
    print(torch.manual_seed(0) and torch.randn(1).item())
atexit.register(draw)
import torch
draw()
"""
    Path("at_exit.py").write_text(program)
    status, output, _ = run("at_exit.py")
    during, at_exit = output.split()
    assert (status, at_exit) == (0, during)


def test_a_console_script_runs(python):
    status, output, _ = run("fastnoise", "diff", "--help")
    assert (status, output.split()[:3]) == (0, ["usage:", "fastnoise", "diff"])


SEEDED = """
import random, subprocess, sys
print(random.random())
import numpy
print(numpy.random.rand())
import torch
print(torch.rand(()).item(), torch.rand((), generator=torch.Generator().manual_seed(1)).item())
if sys.argv[1:]:
    subprocess.run([sys.executable, sys.argv[0]])
"""


def test_the_seed_and_the_trace_reach_the_program_and_its_child(python, tmp_path, capsys):
    (tmp_path / "seeded.py").write_text(SEEDED)
    options = "--seed", "5", "--tr", "trace", "--keep-cpu-generators", "seeded.py"
    _, output, errors = run(*options, "with a child")
    torch.manual_seed(5)
    want = [random.Random(5).random(), np.random.RandomState(5).rand(), fastnoise.rand(()).item()]
    want.append(torch.rand((), generator=torch.Generator().manual_seed(1)).item())
    assert [*map(float, output.split())] == want * 2, errors
    assert sorted(os.listdir("trace")) == ["main-child.jsonl", "main.jsonl"]
    assert main(["diff", "trace", "trace"]) == 0
    assert capsys.readouterr().out.startswith("All 4 draws in 2 processes are the same.\nIf")
    assert run(*options) == (2,)
    assert "already holds a trace" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell")
def test_a_shell_script_that_starts_python_twice(python, tmp_path, capsys):
    endings = "import fastnoise; fastnoise.uninstall()", "raise KeyboardInterrupt"
    lines = [f"{sys.executable} -c 'import torch; torch.rand(1); {each}'" for each in endings]
    (tmp_path / "job").write_text("\n".join(["#!/bin/sh", *lines]))
    (tmp_path / "job").chmod(0o755)
    run("--trace", "trace", "--", "./job")
    assert main(["diff", "trace", "trace"]) == 3
    text = capsys.readouterr().out
    assert "after 1 draws of process main-2, which was killed" in text
    assert ("agree over 2 draws" in text, "called fastnoise.uninstall()" in text) == (True, True)


def test_each_attempt_is_traced_with_its_children(python, tmp_path):
    child = (
        "import random; random.random()"  # It has no trace, and says so in its attempt's folder.
    )
    program = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-c', {child!r}])"
    for _ in range(2):
        assert run("--trace", "job/{attempt}", "-c", program)[0] == 0
    found = {folder.name: sorted(os.listdir(folder)) for folder in (tmp_path / "job").iterdir()}
    assert found == {number: ["fastnoise-uncovered.jsonl", "main.jsonl"] for number in "12"}


@pytest.mark.parametrize("start", [["-m", "fastnoise"], ["-umfastnoise"]])
def test_run_and_diff_do_not_import_torch(start):
    for command in (["run", "-c", "pass"], ["diff", "--help"]):
        line = [sys.executable, "-X", "importtime", *start, *command]
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True)
        assert ("fastnoise._cli" in done.stderr, "torch" in done.stderr) == (True, False)


def test_a_child_that_has_no_fastnoise_is_reported(tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch.py").touch()
    python = tmp_path / "other" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    child = [str(python), "-c", "import torch; print('ran')"]
    program = f"import subprocess; subprocess.run({child}, cwd={str(tmp_path)!r}, check=True)"

    def launch(*options):
        command = [sys.executable, "-m", "fastnoise", "run", *options, "-c", program]
        environment = os.environ | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    done = launch("--trace", tmp_path / "trace")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "has no fastnoise, so this process keeps torch's own noise" in done.stderr
    assert "has no fastnoise" in (tmp_path / "trace/fastnoise-uncovered.jsonl").read_text()
    done = launch("--strict")
    assert (done.returncode, done.stdout, "install fastnoise there" in done.stderr) == (1, "", True)


REACHED = "import os; print('FASTNOISE_RUN' in os.environ)"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell")
@pytest.mark.parametrize(
    ("name", "start", "mode"),
    [
        ("job", "#!/bin/sh\n", 0o755),
        ("./job.sh", "", 0o755),
        ("job", "#!/bin/sh -e\n# python\n", 0o755),
        ("job", None, 0o755),
        ("job", None, 0o644),
    ],
)
def test_any_executable_runs(tmp_path, name, start, mode):
    # `yes` complains of a broken pipe if it has inherited Python's way of ignoring one.
    shell = f'{start}yes | head -0\n{sys.executable} -c "{REACHED}"\n'
    (tmp_path / name).write_text(REACHED if start is None else shell)
    (tmp_path / name).chmod(mode)
    command, environment = [sys.executable, "-m", "fastnoise", "run", name], {"PYTHONPATH": ROOT}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True)
    assert (done.stdout, done.stderr) == (b"True\n", b"")


def test_an_interpreters_path_runs(python):
    assert (
        run(sys.executable, "-X", "utf8", "-Wignore::ImportWarning", "-c", REACHED)[1] == "True\n"
    )


@pytest.mark.parametrize("options", [["-I"], ["-uE"], ["-X", "utf8", "-S"], ["-Werror", "-E"]])
def test_options_that_would_keep_fastnoise_out_are_refused(python, options, capsys):
    assert run(sys.executable, *options, "show.py") == (2,)
    assert "would keep fastnoise out" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell")
def test_what_cannot_be_started_is_bad_usage(tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    command = [sys.executable, "-m", "fastnoise", "run", tmp_path / "job.sh"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "job.sh: Permission denied" in done.stderr) == (2, True)


EARLY = """
import os, random, subprocess, sys
numbers = [random.random() for _ in range(312 * int(sys.argv[1]))]  # Whole turns of the generator.
if hasattr(os, "fork") and not os.fork():
    os._exit(0)
subprocess.run([sys.executable, "-c", "import random; random.random()"])
import torch
"""


def test_what_happens_before_torch_is_imported(python, tmp_path, capsys):
    (tmp_path / "early.py").write_text(EARLY)
    for count in "01":
        run("--seed", "0", "--trace", count, "early.py", count)
    assert main(["diff", "--json", "0", "1"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["difference"]["cause"] == "python"
    assert "never imported torch" in report["uncovered"][-1]
    assert ("forked before torch" in report["uncovered"][0]) == hasattr(os, "fork")


def test_on_windows_ctrl_c_is_the_programs_to_handle(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(
        subprocess, "call", lambda *_, **__: signal.raise_signal(signal.SIGINT) or 7
    )
    before = signal.getsignal(signal.SIGINT)
    try:
        assert main(["run", "train.py"]) == 7
    except KeyboardInterrupt:
        pytest.fail("it did not wait for the program")
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(sys.platform == "linux", reason="the next test covers it")
def test_a_program_with_a_spawned_worker(tmp_path):
    (tmp_path / "my lôader.py").write_text(LOADER)
    command = [sys.executable, "-m", "fastnoise", "run", tmp_path / "my lôader.py"]
    done = subprocess.run(command, cwd=ROOT, timeout=300, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    torch.manual_seed(0)
    assert json.loads(done.stdout) == [fastnoise.randn(3).tolist()] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_torchrun_with_workers_and_dtensors(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [
        sys.executable,
        *f"{torchrun} -m fastnoise run --strict --seed 0 --trace trace rank.py".split(),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, timeout=300, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    torch.manual_seed(0)
    want = fastnoise.randn(3).tolist()
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["worker"] == found["factory"] == want
        assert "draws each shard of a DTensor alone" in found["refused"]
    names = sorted(path.stem for path in (tmp_path / "trace").iterdir())
    assert names == ["rank0", "rank0-at0-process1", "rank1", "rank1-at0-process1"]
    # The ranks are seeded alike for the whole tensors. Only those count as repeating each other.
    lines = [*map(json.loads, (tmp_path / "trace/rank1.jsonl").read_text().splitlines())]
    dropouts = [each.get("shared") for each in lines if each.get("draw") == "dropout"]
    assert dropouts == [None, True] * 3
    assert [each.get("shared") for each in lines if each.get("draw") == "multinomial"][:2] == [
        None,
        True,
    ]
