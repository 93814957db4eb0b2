from pathlib import Path

import pytest
from support import python


@pytest.mark.integration
def test_npu_tensors_through_stand_ins():
    assert "all checks ran" in python(Path(__file__).with_name("npu_stand_in.py")).stdout
