"""Adam, with float or 8-bit moments: the optimizers, and the step under `adamw_step_` and `aclnn`."""
