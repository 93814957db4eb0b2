import pytest
import torch
import toy
from accelerate import Accelerator

import fused_ops
from fused_ops.optim import AdamW

CLIPPERS = {
    "accelerate clips": {},
    "the optimizer clips": {"max_grad_norm": toy.CLIP},
    "the optimizer unscales": {"fused_unscale": True},
}


class Run:
    def __init__(self, options):
        self.clips = "max_grad_norm" not in options
        self.accelerator = Accelerator(cpu=True, mixed_precision="fp16", gradient_accumulation_steps=toy.ACCUMULATION)
        # accelerate scales losses only on accelerators. This is what it sets there.
        self.accelerator.native_amp, self.accelerator.scaler = True, toy.new_scaler()
        model = toy.new_model()
        optimizer = AdamW(model.parameters(), **toy.OPTIONS, ema_decay=toy.EMA_DECAY, **options)
        self.model, self.optimizer, self.schedule = self.accelerator.prepare(
            model, optimizer, toy.new_schedule(optimizer)
        )

    def train(self, batches):
        for batch in batches:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(toy.loss_of(self.model, batch))
                if self.accelerator.sync_gradients and self.clips:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), toy.CLIP)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return self

    def results(self):
        model = self.accelerator.unwrap_model(self.model)
        return model.state_dict(), self.optimizer.optimizer.ema_state_dict(model)


@pytest.mark.parametrize("options", CLIPPERS.values(), ids=CLIPPERS.keys())
def test_clipping_overflow_accumulation_and_resuming(options, tmp_path):
    first = Run(options).train(toy.batches()[:6])
    first.accelerator.save_state(tmp_path)
    unbroken = first.train(toy.batches()[6:]).results()
    # accelerate sees an overflow only if the scaler skips the step itself.
    torch.testing.assert_close(unbroken, toy.by_hand(schedule_skips_overflow="fused_unscale" not in options))

    resumed = Run(options)
    resumed.accelerator.load_state(tmp_path)
    torch.testing.assert_close(resumed.train(toy.batches()[6:]).results(), unbroken, rtol=0, atol=0)
    with resumed.optimizer.optimizer.swap_ema():
        torch.testing.assert_close(resumed.model.state_dict(), unbroken[1], rtol=0, atol=0)


def test_stepping_in_backward_is_refused_under_the_scaler():
    run = Run({})
    loss = toy.loss_of(run.model, toy.batches()[0])
    with pytest.raises(fused_ops.ArgumentError, match="GradScaler"), run.optimizer.optimizer.step_in_backward():
        run.accelerator.backward(loss)
    assert not run.optimizer.state


def test_a_stance_redirects_accelerates_compilation_to_our_backend():
    class Block(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.layer_norm(x, x.shape[-1:]) * (1 + x[:, :1])

    accelerator = Accelerator(dynamo_backend="inductor")
    with torch.compiler.set_stance(force_backend="fused_ops_eager"), fused_ops.record_fusions() as report:
        accelerator.prepare(Block())(torch.randn(2, 4, 8, device=accelerator.device))
    assert [found.operator for found in report.fused] == ["ada_layer_norm"]
