from pathlib import Path

from support import python


def test_npu_tensors_through_stand_ins():
    assert "all checks ran" in python(Path(__file__).with_name("npu_stand_in.py")).stdout
