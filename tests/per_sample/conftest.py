import pytest

import fastnoise


@pytest.fixture(autouse=True)
def _installed():
    fastnoise.install(strict=True)
    yield
    fastnoise.uninstall()
