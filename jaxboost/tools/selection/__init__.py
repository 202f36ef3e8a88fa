"""Choosing a model on held-out rows: `evaluate`, `cv` and `autofit`, and what `compare` shares."""
