import pytest

import fastnoise


@pytest.fixture(autouse=True)
def _left_uninstalled():
    yield
    fastnoise.uninstall()


@pytest.fixture
def installed():
    fastnoise.install(strict=True)
