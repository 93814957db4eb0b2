"""The maintainer's comparison of two diffusers releases."""

import shutil
from pathlib import Path

import diffusers
import pytest

from fused_ops.integrations.diffusers import changes

INSTALLED = Path(diffusers.__file__).parent
WAN = "diffusers/models/transformers/transformer_wan.py"


def test_every_forward_of_the_installed_release_is_known(tmp_path, capsys):
    (tmp_path / "diffusers" / "models").mkdir(parents=True)
    assert changes.main([str(tmp_path), str(INSTALLED.parent)]) == 0
    assert capsys.readouterr().out.endswith("Methods that need a look: 0.\n")


@pytest.fixture
def compare(tmp_path, capsys):
    """Compares the installed Wan with an edited copy. Gives the exit status and the output."""

    def run(before, after):
        for release in ("old", "new"):
            (tmp_path / release / WAN).parent.mkdir(parents=True)
            shutil.copy(INSTALLED.parent / WAN, tmp_path / release / WAN)
        source = (tmp_path / "new" / WAN).read_text()
        assert before in source
        (tmp_path / "new" / WAN).write_text(source.replace(before, after))
        return changes.main([str(tmp_path / "old"), str(tmp_path / "new")]), capsys.readouterr().out

    return run


def test_a_changed_forward_is_shown_as_a_diff(compare):
    status, output = compare("attn_output * gate_msa", "attn_output / gate_msa")
    assert status == 1
    assert "transformer_wan.WanTransformerBlock.forward has changed. Its digest is now " in output
    removed, added = (line for line in output.splitlines() if line.startswith(("- ", "+ ")))
    assert "attn_output * gate_msa" in removed
    assert "attn_output / gate_msa" in added


def test_comments_and_annotations_are_no_change(compare):
    status, _ = compare("temb: torch.Tensor,", "temb: object,  # the timestep's embedding")
    assert status == 0


def test_a_renamed_class_is_gone_and_its_forward_is_recognised(compare):
    status, output = compare("class WanTransformerBlock", "class Renamed")
    assert status == 1
    assert "WanTransformerBlock.forward is gone" in output
    assert "Renamed is new, and has the forward of transformers.transformer_wan.WanTransformerBlock" in output


def test_a_folder_without_diffusers_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        changes.main([str(tmp_path)] * 2)
    assert "holds no diffusers package" in capsys.readouterr().err
