"""`fused-ops tune`. Not named `tune`, which is the public function."""
