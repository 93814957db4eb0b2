"""Fine-tunes a LoRA for a few steps, plain and patched, and prints the time, memory and loss of each.

    python bench/compare_lora.py [--steps N] [--tokens N]

The model is a small FLUX.1 with random weights, and the adapters are PEFT's. Every side has gradient checkpointing,
starts from the same weights, and learns the same image.
"""

import argparse
import copy
import math
import statistics
import time

import torch
from diffusers import FluxTransformer2DModel
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import memory
from fused_ops_autotune.terminal import print_table, say
from peft import LoraConfig
from torch import Tensor, nn

import fused_ops

DEVICE = machine.device()
CHANNELS, TEXT_TOKENS = 64, 64


def adapted_model() -> nn.Module:
    sizes = {"num_attention_heads": 6, "attention_head_dim": 64, "axes_dims_rope": (8, 28, 28)}
    sizes |= {"joint_attention_dim": CHANNELS, "pooled_projection_dim": CHANNELS}
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=4, **sizes).requires_grad_(False)
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and "blocks" in name and "norm" not in name
    ]
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=layers))
    model.enable_gradient_checkpointing()
    return model.to(DEVICE).train()


def example(tokens: int) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the inputs for an image that is half noise, and the direction of the noise, which is to be learnt."""
    with DEVICE:
        image, noise = torch.randn(1, 1, CHANNELS), torch.randn(1, tokens, CHANNELS)
        inputs = {"hidden_states": (image + noise) / 2, "timestep": torch.tensor([0.5])}
        inputs |= {"encoder_hidden_states": torch.randn(1, TEXT_TOKENS, CHANNELS)}
        inputs |= {"pooled_projections": torch.randn(1, CHANNELS)}
        inputs |= {"img_ids": torch.rand(tokens, 3), "txt_ids": torch.zeros(TEXT_TOKENS, 3)}
    return inputs, noise - image


class Run:
    """Holds one side's model and optimizer, and the time and loss of each step that it has taken."""

    def __init__(self, model: nn.Module, inputs: dict[str, Tensor], target: Tensor) -> None:
        self.model, self.inputs, self.target = model, inputs, target
        self.optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-3)
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def step(self) -> None:
        start = time.perf_counter()
        # Many CPUs have no fast bfloat16 products.
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type != "cpu"):
            predicted = self.model(**self.inputs).sample
        loss = nn.functional.mse_loss(predicted.float(), self.target)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # which waits for the device
        self.seconds.append(time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    if options.steps < 3 or options.tokens < 1:
        parser.error("expected at least 3 steps and 1 token")

    machine.avoid_cudnn_attention()
    torch.manual_seed(0)
    model, (inputs, target) = adapted_model(), example(options.tokens)
    budgets = {"patched, with a budget of 0": 0, "patched, with no limit": math.inf}
    runs = {name: Run(copy.deepcopy(model), inputs, target) for name in ("plain", *budgets)}
    for name, budget in budgets.items():
        fused_ops.patch(runs[name].model, checkpoint_budget=budget)

    say(f"Fine-tuning a small FLUX.1 for {options.steps} steps. The first patched step traces its blocks.")
    for _ in range(options.steps - 1):
        for run in runs.values():  # in turns, so that a busy moment slows all alike
            run.step()
    seconds = {name: statistics.median(run.seconds[1:]) for name, run in runs.items()}
    rows = []
    for name, run in runs.items():
        peak = memory.peak_of_step(run.step, run.model, inputs, run.optimizer)
        speed = f"{seconds[name] * 1e3:,.0f}", f"{seconds['plain'] / seconds[name]:.2f}"
        rows.append((name, *speed, f"{peak / 2**20:,.0f}", f"{run.losses[0]:.4f}", f"{run.losses[-1]:.4f}"))
    headings = ["LoRA step", "ms", "speed-up", "peak MiB", "first loss", "last loss"]
    print_table(machine.device_name(DEVICE), headings, rows)


if __name__ == "__main__":
    main()
