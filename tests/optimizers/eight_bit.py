"""What the tests of 8-bit moments share."""

import torch

BLOCK = 128


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def stepped(optimizer, steps, first=0):
    for step in range(first, first + steps):
        give_gradients(parameters(optimizer), seed=step)
        optimizer.step()
    return optimizer


def block_dims(state):
    return [int(digit) - 1 for digit in str(state["block_order"])]


def moments(state):
    """Returns m and v in float64, with the parameter's shape, read as the manual describes the format."""
    m_codes, v_codes = state["exp_avg_codes"].cpu(), state["exp_avg_sq_codes"].cpu()
    unit, top, spacing = (
        state[key].cpu().reshape(-1).repeat_interleave(BLOCK)[: m_codes.numel()].view(m_codes.shape)
        for key in ("exp_avg_units", "exp_avg_sq_tops", "exp_avg_sq_spacings")
    )
    v = (top.view(torch.int32) - (v_codes.int() + 128) * spacing.int()).view(torch.float32).double()
    m = m_codes.double() * m_codes.double().abs() * unit * 2 ** v.sqrt().log2().floor()
    back = torch.tensor(block_dims(state)).argsort().tolist()
    return m.permute(back), v.permute(back)


def assert_same_state(optimizer, expected):
    torch.testing.assert_close(parameters(optimizer), parameters(expected), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"], rtol=0, atol=0)
