"""Reproductions of published boosting experiments. `python -m experiments` lists them."""
