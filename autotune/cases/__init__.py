"""A case describes one call of an operator. `check`, `bench`, `tune` and `audit` all work from cases."""
