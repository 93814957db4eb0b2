"""A small task with one batch that overflows, and a hand-written loop that the trainers must match."""

import torch

OPTIONS = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3}
CLIP, ACCUMULATION, EMA_DECAY = 0.5, 2, 0.75
BATCHES, OVERFLOW = 12, 3


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


def batches():
    data = torch.randn(BATCHES, 5, 4, generator=torch.Generator().manual_seed(1))
    data[OVERFLOW] *= 1e4
    return list(data)


def new_scaler():
    return torch.amp.GradScaler("cpu", init_scale=256)


def new_schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss_of(model, batch):
    return model(batch).float().square().mean()


def by_hand(schedule_skips_overflow):
    """The weights and their averages after torch's AdamW."""
    model, scaler = new_model(), new_scaler()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    schedule, averages = new_schedule(optimizer), {name: value.clone() for name, value in model.state_dict().items()}
    overflows = 0
    for number, batch in enumerate(batches(), 1):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss / ACCUMULATION).backward()
        if number % ACCUMULATION == 0:
            scaler.unscale_(optimizer)
            overflowed = not torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).isfinite()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            overflows += overflowed
            if not (overflowed and schedule_skips_overflow):
                schedule.step()
            for name, value in () if overflowed else model.state_dict().items():
                averages[name].lerp_(value, 1 - EMA_DECAY)
    assert overflows == 1
    return model.state_dict(), averages
