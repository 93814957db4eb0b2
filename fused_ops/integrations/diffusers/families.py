"""Every family's rules."""

from fused_ops.integrations.diffusers import (
    adaln_modules,
    dit,
    flux,
    flux2,
    hunyuan_video,
    hunyuan_video_i2v,
    ltx,
    parts,
    processors,
    qwen_image,
    sd3,
    wan,
    z_image,
)
from fused_ops.integrations.diffusers.rule import Rule

FAMILIES = (adaln_modules, dit, flux, flux2, hunyuan_video, hunyuan_video_i2v, ltx, qwen_image, sd3, wan, z_image)
RULES = [rule for module in (*FAMILIES, processors, parts) for rule in module.RULES]


def rules_for(class_path: str) -> list[Rule]:
    """A class has several rules if its arguments differ between releases."""
    return [rule for rule in RULES if class_path in rule.classes]
