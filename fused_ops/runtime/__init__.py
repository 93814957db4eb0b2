"""Between an operator and a backend: kernel specs, scopes, tuned configs, the memory gate and the launch."""
