"""Adapters from a `Dataset` to arrays, batches, torch tensors and image grids, for users' code."""
