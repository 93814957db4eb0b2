"""The device code that operators share. Importing a module here needs Triton, so that waits for the first launch."""
