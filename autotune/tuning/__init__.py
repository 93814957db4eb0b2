"""The command `fused-ops tune`. The folder is not named `tune`, which is the public function."""
