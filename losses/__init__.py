"""Research objectives on the public API. Each runs as a demo, as in `python losses/tobit.py`."""
