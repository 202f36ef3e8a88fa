"""Boosting methods side by side, on the same rows."""
