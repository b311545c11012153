"""A small stand-in for workers and router, for `--simulate` and for tests. No figure from it describes a real GPU."""
