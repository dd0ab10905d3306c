"""Whole jobs: `core` and a solver under `vmap`, as one compiled program that `batching` feeds."""
