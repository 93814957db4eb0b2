"""Becomes the Python that runs the user's script.

So the script has its own arguments, paths, signals and exit code, and may set variables before it imports torch. Our
part starts from `sitecustomize`, which the processes that the script starts inherit.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from fused_ops_autotune.running.settings import VARIABLE, Settings

from fused_ops import ArgumentError

_STARTUP = Path(__file__).with_name("startup")


def run(target: str, arguments: list[str], is_a_module: bool, settings: Settings) -> NoReturn:
    if not is_a_module and not Path(target).exists():
        raise ArgumentError(f"there is no script {target}; expected a path, or -m and the name of a module")
    command = [sys.executable, "-m" if is_a_module else "--", target, *arguments]
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), VARIABLE: settings.to_json()}
    if sys.platform == "win32":  # where exec would return to the shell at once
        raise SystemExit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
