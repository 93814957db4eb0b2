"""Ways to put other libraries' models on the fused kernels."""

import importlib
import sys

# A patched model that release 0.1 pickled names its forwards by these paths.
for _name in ("adaln_modules", "dit", "final_norm", "flux", "ltx", "patching", "sd3", "wan"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"{__name__}.diffusers.{_name}")
