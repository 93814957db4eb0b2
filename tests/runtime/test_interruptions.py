"""Ctrl-C and fork, while the interpreter has Triton patched."""

import itertools
import sys
import threading

import pytest
import torch
import triton.language as tl
from support import python
from triton.runtime.jit import JITFunction

import fused_ops
from fused_ops.backends import interpreting
from fused_ops.backends.base import LANGUAGE_LOCK
from fused_ops.kernels import rounding


def triton_as_it_is():
    return [dict(vars(owner)) for owner in (tl, tl.core, tl.tensor, JITFunction)]


def interrupted_at(line, call):
    """Raises at that line of those that `interpreting` runs, as Ctrl-C could. False if it runs fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != interpreting.__file__:
            return None
        # Python handles no signal between a `with` block's last line and its exit, which `run` ends with.
        if event == "line" and frame.f_code is not interpreting.run.__code__ and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_ctrl_c_leaves_triton_and_its_lock_as_they_were():
    def call():
        with fused_ops.use_backend("interpreter"):
            return fused_ops.modulate(torch.ones(2, 8), torch.ones(8))

    call()
    before, interruptions = triton_as_it_is(), 0
    for line in itertools.chain(range(12), itertools.count(12, 61)):
        if not interrupted_at(line, call):
            break
        interruptions += 1
        assert not rounding.INTERPRETING
        for now, was in zip(triton_as_it_is(), before, strict=True):
            assert [name for name in now.keys() | was.keys() if now.get(name) is not was.get(name)] == [], line
    assert interruptions > 20
    free = []
    thread = threading.Thread(target=lambda: free.append(LANGUAGE_LOCK.acquire(False) and not LANGUAGE_LOCK.release()))
    thread.start()
    thread.join()
    assert free == [True]
    assert call().eq(2).all()


def test_autograd_learns_of_an_interrupted_update(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    param = torch.ones(4, requires_grad=True)
    param.grad, loss = torch.ones(4), param.square().sum()
    monkeypatch.setattr(interpreting, "run", interrupt)
    with pytest.raises(KeyboardInterrupt), fused_ops.use_backend("interpreter"):
        fused_ops.optim.AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


FORK = """
import os, signal, threading, time, torch, fused_ops
from fused_ops.kernels import rounding
torch.set_num_threads(1)
def work(rows):
    with fused_ops.use_backend("interpreter"), fused_ops.use_config("modulate_forward", block_rows=1):
        return fused_ops.modulate(torch.ones(rows, 8), torch.ones(8))
work(1)
thread = threading.Thread(target=work, args=(300,))
thread.start()
while not rounding.INTERPRETING:
    assert thread.is_alive()
    time.sleep(0.001)
if (child := os.fork()) == 0:
    signal.alarm(100)
    os._exit(0 if not rounding.INTERPRETING and work(2).eq(2).all() else 1)
print("status", os.waitpid(child, 0)[1])
"""


@pytest.mark.integration
def test_a_child_forked_during_a_kernel_can_run_one():
    assert "status 0" in python("-c", FORK).stdout
