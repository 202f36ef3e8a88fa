"""Figures. Each function imports matplotlib when it is called, and returns a `Figure`."""
