"""Notices a run of skipped steps, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.backends import has_streams

RUN = 8  # steps


class SkippedSteps:
    """Reads the steps' flags `RUN` at a time, so a run of twice that length is always found."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._verdict: Tensor | None = None  # on its way to the host
        self._arrival: Any = None

    def ends_a_run(self, skipped: Tensor | None) -> bool:
        """Takes one step's flag. Returns whether `RUN` steps in a row have lately been skipped."""
        if skipped is None or skipped.is_meta:
            return False
        module = torch.get_device_module(skipped.device) if has_streams(skipped.device) else None
        if module is not None and module.is_current_stream_capturing():
            return False
        self._flags.append(skipped)
        if len(self._flags) >= RUN and self._verdict is None:
            flags, self._flags = [flag.to(skipped.device) for flag in self._flags[-RUN:]], []
            self._verdict = torch.stack(flags).all().to("cpu", non_blocking=True)
            self._arrival = None if module is None else module.current_stream(skipped.device).record_event()
        if self._verdict is None or (self._arrival is not None and not self._arrival.query()):
            return False
        verdict, self._verdict = self._verdict, None
        return bool(verdict)
