"""One round of boosting. Start at round.py; docs/architecture.md gives an order to read in."""
