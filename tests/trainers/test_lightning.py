import lightning
import pytest
import torch
import toy
from lightning.pytorch.plugins import MixedPrecision
from omegaconf import OmegaConf
from support import saved_and_loaded

from fused_ops.optim import AdamW


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.model, self.options, self.hook_saw = toy.new_model(), options, []

    def configure_optimizers(self):
        optimizer = AdamW(self.parameters(), **toy.OPTIONS, ema_decay=toy.EMA_DECAY, **self.options)
        return [optimizer], [{"scheduler": toy.new_schedule(optimizer), "interval": "step"}]

    def training_step(self, batch, _):
        return toy.loss_of(self.model, batch)

    def on_before_optimizer_step(self, optimizer):
        self.hook_saw.append(self.model.bias.grad.norm().item())


def fit(module, batches, epochs, clip, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[MixedPrecision("16-mixed", "cpu", toy.new_scaler())],
        gradient_clip_val=clip,
        accumulate_grad_batches=toy.ACCUMULATION,
        max_epochs=epochs,
        barebones=True,
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


def results(trainer):
    model = trainer.lightning_module.model
    return model.state_dict(), trainer.optimizers[0].ema_state_dict(model)


@pytest.mark.parametrize(
    ("options", "clip"),
    [({}, toy.CLIP), ({"max_grad_norm": toy.CLIP, "fused_unscale": True}, None)],
    ids=["Lightning clips", "the optimizer clips"],
)
def test_clipping_overflow_accumulation_and_resuming(options, clip, tmp_path):
    unbroken = fit(module := Module(**options), toy.batches(), 1, clip)
    torch.testing.assert_close(results(unbroken), toy.by_hand(schedule_skips_overflow=False))
    hook_saw_scaled_gradients = module.hook_saw[0] > 10
    assert hook_saw_scaled_gradients == (clip is None)

    fit(Module(**options), toy.batches()[:6], 1, clip).save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(Module(**options), toy.batches()[6:], 2, clip, tmp_path / "half.ckpt")
    torch.testing.assert_close(results(resumed), results(unbroken), rtol=0, atol=0)


def test_options_from_a_config_library():
    options = OmegaConf.create({"lr": 0.5, "betas": [0.5, 0.75]})
    optimizer = AdamW(toy.new_model().parameters(), **options)
    assert saved_and_loaded(optimizer.state_dict())["param_groups"][0]["betas"] == (0.5, 0.75)
