"""The adaptive norms, modulation and gated residuals, which are cases of one formula."""
