"""Notices a `fork` after JAX has started. JAX's threads do not survive one, so JAX would hang."""

import os
import sys

_forked_after_start = False


def forked_after_jax_started() -> bool:
    """Whether this process is a fork of one that had started JAX's runtime.

    It sees the forks that come after `import jaxboost`, and imports no JAX itself.
    """
    return _forked_after_start


def _note_fork() -> None:
    global _forked_after_start
    # JAX has no public way to ask this that would not start the runtime.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _forked_after_start = bool(getattr(bridge, "_backends", None))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_note_fork)
