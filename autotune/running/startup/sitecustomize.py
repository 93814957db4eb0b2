"""Python runs this as it starts, in every process under `fused-ops run`."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _start_watching(_: object) -> None:
    importlib.import_module("fused_ops_autotune.running.watching").start()


def _replace_its_optimizer(bitsandbytes: object) -> None:
    importlib.import_module("fused_ops_autotune.running.watching").replace_8_bit_optimizer(bitsandbytes)


def _wait_for_torch() -> None:
    # The script may have started another Python, or one with other variables.
    if "FUSED_OPS_RUN" not in os.environ or importlib.util.find_spec("fused_ops_autotune") is None:
        return
    from fused_ops_autotune.running.imports import after_import

    # In two steps, since it may be fused_ops that imports torch.
    after_import("fused_ops", _start_watching)
    after_import("bitsandbytes", _replace_its_optimizer)
    after_import("torch", lambda _: importlib.import_module("fused_ops"))


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _wait_for_torch()
    _run_the_one_that_this_hides()
