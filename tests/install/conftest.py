import pytest

import fastnoise


@pytest.fixture(autouse=True)
def _left_uninstalled():
    yield
    fastnoise.uninstall()


@pytest.fixture
def installed():
    fastnoise.install(strict=True)


@pytest.fixture
def matching():
    fastnoise.install(strict=True, match_cpu=True)


@pytest.fixture(params=[False, True], ids=["own", "match_cpu"])
def each_rule(request):
    """Whether match_cpu is set."""
    fastnoise.install(strict=True, match_cpu=request.param)
    return request.param
