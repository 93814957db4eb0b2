"""`fused-ops run` behaves as python does, and patches denoisers alone."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

COMMAND = [sys.executable, "-m", "fused_ops_autotune", "run"]
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{ROOT / 'tests/models'}"}
ENVIRONMENT |= {"FUSED_OPS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

ABOUT_ITSELF = """
import json, sys, sitecustomize
print(json.dumps([sys.argv, sys.path[0], __name__, "torch" in sys.modules, sys.stdin.read(), sitecustomize.__file__]))
sys.exit(7)
"""

TRAINER = """
import copy, os, torch
import own_models as own

class TextEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([own.SelfCheckpointingBlock()])

    def forward(self, x, condition, angles):
        return self.layers[0](x, condition, angles)

class Wrapper(torch.nn.Module):
    '''It calls the denoiser's blocks, and never the denoiser.'''

    def __init__(self):
        super().__init__()
        self.encoder, self.denoiser = TextEncoder(), copy.deepcopy(own.Denoiser())

    def forward(self, x, t, angles):
        x = self.encoder(x, t, angles)
        for block in self.denoiser.blocks:
            x = block(x, t, angles)
        return x

torch.manual_seed(0)
model = Wrapper()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
losses = []
for step in range(3):
    (loss, *_), launched = own.outcome(model, own.inputs(tokens=4 + step))
    optimizer.step()
    losses.append(loss.item())
print(repr([losses, len(launched), type(optimizer).__module__.split(".")[0]]) + "\\n", end="")
"""


def run(*arguments, folder, command=COMMAND, **options):
    options = {"env": ENVIRONMENT} | options
    return subprocess.run([*command, *map(str, arguments)], cwd=folder, capture_output=True, text=True, **options)


@pytest.mark.parametrize("target", [["my scripts/about.py"], ["-m", "about"]], ids=["script", "module"])
def test_the_script_sees_what_it_sees_under_python(target, tmp_path):
    for folder in ("my scripts", ".", "site"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / ("sitecustomize.py" if folder == "site" else "about.py")).write_text(
            "" if folder == "site" else ABOUT_ITSELF
        )
    arguments = [*target, "--help", "--optimizers", "-m", "--", "a b", "$HOME", ""]
    options = {"folder": tmp_path, "input": "typed", "env": ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}}
    ours, theirs = run(*arguments, **options), run(*arguments, command=[sys.executable], **options)
    assert (ours.returncode, json.loads(ours.stdout)) == (7, json.loads(theirs.stdout))


def test_a_signal_reaches_the_script(tmp_path):
    (tmp_path / "wait.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(600)")
    with subprocess.Popen([*COMMAND, "wait.py"], cwd=tmp_path, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_missing_script_is_named(tmp_path):
    result = run("trian.py", folder=tmp_path)
    assert (result.returncode, result.stderr.split(";")[0]) == (2, "fused-ops: there is no script trian.py")


def test_a_script_with_no_denoiser_is_told_so(tmp_path):
    (tmp_path / "plain.py").write_text("import fused_ops, torch\ntorch.nn.Linear(2, 2)(torch.ones(2))")
    assert "this process ran no denoiser" in run("plain.py", folder=tmp_path, check=True).stderr


def results_of(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line.replace("'", '"')) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """Returns the script, and its losses under python."""
    script = tmp_path_factory.mktemp("trainer") / "train.py"
    script.write_text(TRAINER)
    ((losses, launches, library),) = results_of(run(script, folder=script.parent, command=[sys.executable]))
    assert (launches, library) == (0, "torch")
    return script, pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(("options", "library"), [([], "torch"), (["--optimizers"], "fused_ops")])
def test_only_the_denoiser_is_fused_and_the_losses_stay(options, library, trainer):
    script, losses = trainer
    result = run(*options, script, folder=script.parent)
    assert results_of(result) == [[losses, 12, library]]
    assert "fused-ops run: Denoiser: 2 of 2 transformer blocks fused" in result.stderr


def test_bitsandbytes_optimizer_is_replaced_when_that_is_imported(tmp_path):
    (package := tmp_path / "bitsandbytes").mkdir()
    (package / "__init__.py").write_text("from . import optim")
    (package / "optim.py").write_text("import torch\nAdamW8bit = None")
    (tmp_path / "name.py").write_text("import bitsandbytes as bnb\nprint(bnb.optim.AdamW8bit.__module__)")
    assert run("--optimizers", "name.py", folder=tmp_path, check=True).stdout.startswith("fused_ops.optim")


PROGRAM = Path(sys.executable).with_name("fused-ops")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
LAUNCHERS = {
    "torchrun around it": ([sys.executable, *TORCHRUN, "--local-addr=127.0.0.1", "--no-python", PROGRAM, "run"], 2),
    "accelerate inside it": ([*COMMAND, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"], 1),
}


@pytest.mark.parametrize(("command", "ranks"), LAUNCHERS.values(), ids=LAUNCHERS.keys())
def test_every_rank_of_a_launcher_is_fused_and_one_reports(command, ranks, trainer):
    script, losses = trainer
    result = run(script, folder=script.parent, command=command)
    assert results_of(result) == [[losses, 12, "torch"]] * ranks
    assert result.stderr.count("2 of 2 transformer blocks fused") == 1
