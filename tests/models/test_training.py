"""Whole training runs, against plain PyTorch's."""

import re
import runpy
import sys

import pytest
import torch
from support import ROOT

import fused_ops


def test_the_example_trains_as_plain_pytorch_does():
    example = runpy.run_path(str(ROOT / "docs/examples/train_dit.py"))
    model = example["make_model"]()
    untrained = torch.tensor(example["train"](model, torch.optim.SGD(model.parameters(), lr=0), 20, 2))
    plain = torch.optim.AdamW(model.parameters())
    plain.register_step_pre_hook(lambda *_: (torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), None)[1])
    expected = torch.tensor(example["train"](model, plain, 20, 2))
    # Against the same batches, since from one batch to the next the loss moves more by chance than by training.
    assert not torch.allclose(untrained, expected, rtol=1e-2)

    fused_ops.patch(patched := example["make_model"]())
    optimizer = fused_ops.optim.AdamW(patched.parameters(), max_grad_norm=1.0, ema_decay=0.9)
    losses = torch.tensor(example["train"](patched, optimizer, 20, 2))
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lion"])
def test_the_examples_loss_falls(name):
    """The loss is taken over enough images that the choice of batches moves either mean by only a few hundredths."""
    example = runpy.run_path(str(ROOT / "docs/examples/train_dit.py"))
    fused_ops.patch(model := example["make_model"]())
    optimizer = example["OPTIMIZERS"][name](model.parameters(), max_grad_norm=1.0, ema_decay=0.9)
    losses = torch.tensor(example["train"](model, optimizer, 80, 64))
    assert losses[-20:].mean() < 0.8 * losses[:3].mean()


def test_the_lora_of_make_run_learns_alike_plain_and_patched(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_lora.py", "--steps", "3", "--tokens", "8"])
    runpy.run_path(str(ROOT / "bench/compare_lora.py"), run_name="__main__")
    losses = [list(map(float, pair)) for pair in re.findall(r"(\d\.\d{4}) +(\d\.\d{4})", capsys.readouterr().out)]
    plain, *patched = losses
    assert plain[1] < plain[0]
    assert patched == [pytest.approx(plain, rel=1e-2)] * 2


@pytest.mark.slow
def test_hugging_face_trainer_follows_torchs_loss_curve(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer((ROOT / "LICENSE").read_text()[:3000]).input_ids[:256]).view(8, 32)
    curves = []
    for kind in (fused_ops.optim.AdamW, torch.optim.AdamW):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
        model.transformer.wte.requires_grad_(False)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, per_device_train_batch_size=4, logging_steps=1, save_steps=8, report_to=[]
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            optimizer_cls_and_kwargs=(kind, {"lr": 1e-3}),
        )
        trainer.train()
        curves.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    assert curves[0][-2:].mean() < 0.8 * curves[0][:2].mean()
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
