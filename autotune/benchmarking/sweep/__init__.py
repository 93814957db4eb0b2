"""`fused-ops bench --sweep`: every public function, through each interface and on each kind of input."""
