"""Train a small class-conditional DiT on scikit-learn's digits, with fused kernels, clipping and EMA.

    python docs/examples/train_dit.py --steps 1500 --out out/dit

Saves loss.png and samples.png.
"""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from diffusers import DiTTransformer2DModel
from matplotlib.figure import Figure
from rich.progress import track
from sklearn.datasets import load_digits

import fused_ops

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
MAX_GRAD_NORM = 1.0
OPTIMIZERS = {
    "adamw": functools.partial(fused_ops.optim.AdamW, lr=1e-3),
    "adafactor": functools.partial(fused_ops.optim.Adafactor, lr=1e-3, scale_parameter=False, relative_step=False),
    "lion": functools.partial(fused_ops.optim.Lion, lr=3e-4),
}


def make_model(seed: int = 0) -> torch.nn.Module:
    torch.manual_seed(2 * seed)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 3, "num_embeds_ada_norm": 10}
    return DiTTransformer2DModel(in_channels=1, sample_size=8, patch_size=2, **sizes).to(DEVICE)


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int, batch: int, seed: int = 0
) -> list[float]:
    """Trains by flow matching: at a point between an image and noise, the model predicts which way the noise is."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=DEVICE)[:, None] / 8 - 1
    labels = torch.tensor(digits.target, device=DEVICE)
    torch.manual_seed(2 * seed + 1)
    losses = []
    for _ in track(range(steps), description="training"):
        chosen = torch.randint(len(images), (batch,), device=DEVICE)
        clean, time = images[chosen], torch.rand(batch, device=DEVICE)
        noise = torch.randn_like(clean)
        predicted = model(torch.lerp(clean, noise, time.view(-1, 1, 1, 1)), 1000 * time, labels[chosen]).sample
        loss = torch.nn.functional.mse_loss(predicted, noise - clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def sample(model: torch.nn.Module, steps: int, rows: int = 4) -> torch.Tensor:
    """Returns a picture with a column for each digit."""
    labels = torch.arange(10, device=DEVICE).repeat(rows)
    x = torch.randn(len(labels), 1, 8, 8, device=DEVICE)
    for step in range(steps, 0, -1):
        x -= model(x, torch.full_like(labels, 1000 * step // steps), labels).sample / steps
    framed = torch.nn.functional.pad(x, (1, 1, 1, 1), value=-1)
    return framed.view(rows, 10, 10, 10).transpose(1, 2).reshape(10 * rows, 100).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--sampling-steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("out/dit"))
    options = parser.parse_args()

    model = make_model()
    report = fused_ops.patch(model)
    optimizer = OPTIMIZERS[options.optimizer](model.parameters(), max_grad_norm=MAX_GRAD_NORM, ema_decay=0.99)
    losses = train(model, optimizer, options.steps, options.batch)
    print(report)
    with optimizer.swap_ema():
        picture = sample(model.eval(), options.sampling_steps, rows=1 if options.steps < 100 else 4)

    options.out.mkdir(parents=True, exist_ok=True)
    curve, grid = Figure(figsize=(6, 3.5), layout="constrained"), Figure(figsize=(8, 3.5), layout="constrained")
    curve.add_subplot(xlabel="step", ylabel="loss").plot(losses)
    curve.savefig(options.out / "loss.png")
    grid.add_subplot(xticks=[], yticks=[], title="EMA samples, 0 to 9").imshow(picture, cmap="gray_r", vmin=-1, vmax=1)
    grid.savefig(options.out / "samples.png")
    print(f"Loss went from {losses[0]:.3f} to {statistics.mean(losses[-20:]):.3f}. The plots are in {options.out}.")


if __name__ == "__main__":
    main()
