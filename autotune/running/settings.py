"""What the command tells the script's processes."""

import json
import os
from typing import NamedTuple

VARIABLE = "FUSED_OPS_RUN"


class Settings(NamedTuple):
    replaces_optimizers: bool
    checkpoint_budget: float | None
    first_process: int  # the id of the one that the command became

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def from_environment() -> "Settings":
        return Settings(**json.loads(os.environ[VARIABLE]))
