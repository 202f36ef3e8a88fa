"""Refits a model on its own splits, differentiably."""
