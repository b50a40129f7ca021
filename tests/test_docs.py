"""Every snippet, docstring example and example script runs."""

import doctest
import importlib
import importlib.util
import inspect
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastnoise
from tests import targets
from tests.oracle import assert_same_bits
from tests.release.interface import public_names

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONAL = {"triton", "diffusers", "transformers", "opacus", "torchdata", "pyro", "lightning"}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text("utf-8"), re.M | re.S)


def require_imports(code):
    for name in OPTIONAL & set(re.findall(r"^(?:import|from) (\w+)", code, re.M)):
        if name == "pyro" and not hasattr(torch.jit, "script"):
            pytest.skip("Pyro needs TorchScript to be imported")
        pytest.importorskip(name)


def python(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = os.environ | loopback | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, timeout=300, env=environment, stdout=subprocess.PIPE, text=True)


@each([page for page in PAGES if blocks(page, "python")])
def test_snippets(path, tmp_path, monkeypatch):
    """A page's `python` blocks run in order. `py` marks a fragment, or one that needs a GPU."""
    code = "\n".join(blocks(path, "python"))
    require_imports(code)
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code, "utf-8")
    if "init_process_group" in code:
        torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        python(*torchrun.split(), "page.py").check_returncode()
    else:
        runpy.run_path("page.py", run_name="__main__")


def test_diff_prints_what_its_guide_shows(tmp_path, monkeypatch):
    page = ROOT / "docs/guides/differences.md"
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(blocks(page, "python")[0], "utf-8")
    runs = [python(*line.split()[1:]) for line in blocks(page, "sh")[0].splitlines()]
    assert [run.returncode for run in runs] == [0, 0, 1]
    want = blocks(page, "text")[0].replace("/home/me/", "...")
    assert doctest.OutputChecker().check_output(want, runs[-1].stdout, doctest.ELLIPSIS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["compile", "guides/serving", "guides/every_gpu"])
def test_the_snippets_for_a_gpu(name):
    page = ROOT / f"docs/{name}.md"
    code = "\n".join(blocks(page, "(?:py|python)" if "guides" in name else "py"))
    assert '"cuda"' in code
    require_imports(code)
    try:
        exec(code, {})
    finally:
        fastnoise.uninstall()


@pytest.mark.parametrize("backend", targets.KERNELS[:2], indirect=True)
def test_the_readme_gives_the_cpus_bits_on_a_gpu(backend):
    code, on_cpu, on_gpu = "\n".join(blocks(PAGES[0], "python")), {}, {}
    assert code.count("torch.cuda.is_available()") == 1
    exec(code.replace("torch.cuda.is_available()", "False"), on_cpu)
    exec(code, on_gpu)
    assert not torch.equal(on_gpu["mask"].cpu(), on_cpu["mask"])
    for name in ("matched", "w", "noise", "last"):
        assert on_gpu[name].is_cuda, name
        assert_same_bits(on_gpu[name], on_cpu[name])


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.M | re.S)


@each(PAGES)
def test_links_lead_somewhere(path):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / link if link else path
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
    link = f"({path.relative_to(ROOT).as_posix()}"
    assert path == PAGES[0] or link in prose(PAGES[0]) + prose(PAGES[1])


def test_docstrings():
    runner, scope = doctest.DocTestRunner(), {"fastnoise": fastnoise, "torch": torch}
    for found in pkgutil.walk_packages(fastnoise.__path__, "fastnoise."):
        if "triton" not in found.name or importlib.util.find_spec("triton"):
            module = importlib.import_module(found.name)
            for test in doctest.DocTestFinder().find(module, globs=scope):
                runner.run(test)
    for name in fastnoise.__all__:  # Those that claim the package as their module.
        if getattr(getattr(fastnoise, name), "__module__", None) == "fastnoise":
            for test in doctest.DocTestFinder().find(getattr(fastnoise, name), globs=scope):
                runner.run(test)
    assert runner.failures == 0
    assert runner.tries > 20


def test_each_public_docstring_names_its_parameters():
    pytest.importorskip("triton")
    missing = {}
    for name in public_names():
        value = pkgutil.resolve_name(name)
        if inspect.ismodule(value) or not callable(value) or name.endswith("__"):
            continue
        value = getattr(value, "fn", value)  # Triton keeps a function there.
        text = "".join(re.findall(r"`[^`]*`", value.__doc__ or ""))
        given = inspect.signature(value).parameters.keys() - {"self", "args", "kwargs"}
        wanted = {each for each in given if each[0] != "_"}
        if left := {each for each in wanted if not re.search(rf"\b{each}\b", text)}:
            missing[name] = sorted(left)
    assert missing == {}


@each(sorted(ROOT.glob("examples/*.py")))
def test_examples(path):
    if path.name != "triton_kernel.py":  # It explains itself when Triton is missing.
        require_imports(path.read_text("utf-8"))
    python(path).check_returncode()
