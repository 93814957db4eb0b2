import pytest

from ptx.h100 import on_h100


@pytest.fixture
def driver():
    with on_h100() as active:
        yield active
