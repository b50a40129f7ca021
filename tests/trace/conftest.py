import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise._cli import main


@pytest.fixture
def traced(tmp_path):
    """Runs a function under a trace, after seeding, and returns the folder."""
    numbers = itertools.count()

    def run(function, *arguments, **options):
        folder = tmp_path / f"run{next(numbers)}"
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        fastnoise.install(trace=folder, **options)
        try:
            function(*arguments)
        finally:
            fastnoise.uninstall()
        return folder

    return run


@pytest.fixture
def on_ranks(traced, tmp_path):
    """As `traced`, for `function(rank, ranks)` on each rank. Those take turns in this process."""

    def run(ranks, function, **keywords):
        job = Path(tempfile.mkdtemp(dir=tmp_path))
        for rank in range(ranks):
            folder = traced(lambda rank=rank: function(rank, ranks, **keywords))
            for file in folder.iterdir():
                file.rename(job / file.name.replace("main", f"rank{rank}"))
        return job

    return run


@pytest.fixture
def diff(capsys):
    def run(*folders):
        """The exit status, the text and the report."""
        capsys.readouterr()
        status = main(["diff", *map(str, folders)])
        text = capsys.readouterr().out
        assert main(["diff", "--json", *map(str, folders)]) == status
        return status, text, json.loads(capsys.readouterr().out)

    return run
