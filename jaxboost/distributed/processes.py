"""What the processes of a job tell each other outside compiled code.

Every process must make the same calls here in the same order, and all get the same answers.
"""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxboost.data.padding import next_power

Value = TypeVar("Value")

VALUE, FAILURE = b"v", b"!"
LOST = (
    "Lost touch with another process. If it has died, run the job again; with a jb.Checkpoint it "
    "resumes."
)
TOLD = "The other processes stop with this error too."


class ProcessError(ValueError):
    """Another process could not go on."""


def all_gather(array: np.ndarray) -> list[np.ndarray]:
    """Each process's array. Their shapes may differ."""
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return [np.load(io.BytesIO(message)) for message in _exchange(VALUE + buffer.getvalue())]


def all_gather_json(value: Value) -> list[Value]:
    """Each process's value, which must be one that JSON can hold."""
    return [json.loads(message) for message in _exchange(VALUE + json.dumps(value).encode())]


def offset(size: int) -> tuple[int, int]:
    """Where this process's items begin when all are laid end to end, and how many there are."""
    sizes = all_gather_json(size)
    return sum(sizes[: jax.process_index()]), sum(sizes)


def assert_equal(facts: dict[str, object]) -> None:
    """Raises a ValueError that names the first fact on which the processes differ."""
    first, *others = all_gather_json(facts)
    for name, value in first.items():
        for process, other in enumerate(others, 1):
            if other.get(name) != value:
                raise ValueError(
                    f"Every process must have the same {name}; process 0 has {value} and "
                    f"{process} has {other.get(name)}."
                )


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises an error of any process's in all of them.

    The others hear of it at their next call here, so make one before compiled code that needs all.
    """
    try:
        yield
    except ProcessError:
        raise
    except Exception as error:
        if not {TOLD, LOST} & {*getattr(error, "__notes__", ())}:
            error.add_note(TOLD if _tell(error) else LOST)
        raise
    all_gather_json(None)


def _tell(error: Exception) -> bool:
    """Whether the others could be told. After compiled code fails, they may be stuck inside it."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return False
    try:
        _exchange(FAILURE + f"{type(error).__name__}: {error}".encode())
    except (ValueError, jax.errors.JaxRuntimeError) as answer:
        return isinstance(answer, ProcessError)
    return True


def _exchange(message: bytes) -> list[bytes]:
    sizes = multihost_utils.process_allgather(np.int32(len(message)))
    padded = message.ljust(next_power(max(sizes.max(), 4096), 4))  # few sizes, so few compilations
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    messages = [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
    for process, other in enumerate(messages):
        if other.startswith(FAILURE):
            raise ProcessError(f"Process {process} failed with {other[1:].decode()}")
    return [other[1:] for other in messages]
