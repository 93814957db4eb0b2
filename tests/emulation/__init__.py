"""What the executors in tests/ptx and tests/hivm share. Both run an accelerator's code on CPU tensors."""
