"""The Adam step, under `adamw_step_`, `aclnn` and the optimizers."""
