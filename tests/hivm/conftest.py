import pytest

from hivm.atlas import on_atlas


@pytest.fixture
def driver():
    with on_atlas() as active:
        yield active
