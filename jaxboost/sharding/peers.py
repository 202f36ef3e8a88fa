"""What the processes of a job tell each other on the host, outside compiled code."""

import contextlib
import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxboost.shapes import next_power, pad_to

_VALUE, _FAILURE = b"v", b"!"
_LOST = "Lost touch with another process. If it has died, run the job again; with a jb.Checkpoint it resumes."
_TOLD = "The other processes stop with this error too."


class PeerError(ValueError):
    """Another process could not go on."""


@dataclasses.dataclass(frozen=True)
class Peers:
    """Every process must make the same calls in the same order, and all get the same answers."""

    count: int = 1
    index: int = 0

    def gather(self, array: Any) -> list[np.ndarray]:
        """Each process's array. Their shapes may differ."""
        if self.count == 1:
            return [np.asarray(array)]
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        return [
            np.load(io.BytesIO(message)) for message in self._exchange(_VALUE + buffer.getvalue())
        ]

    def poll(self, value: Any) -> list[Any]:
        """Each process's value, which must be one that JSON can hold."""
        if self.count == 1:
            return [value]
        return [
            json.loads(message) for message in self._exchange(_VALUE + json.dumps(value).encode())
        ]

    def wait(self) -> None:
        """Returns once every process has come this far."""
        self.poll(None)

    def sum(self, array: Any) -> Any:
        return np.sum(self.gather(array), axis=0)

    def max(self, array: Any) -> Any:
        return np.max(self.gather(array), axis=0)

    def span(self, size: int) -> tuple[int, int]:
        """Where this process's items begin when all are laid end to end, and how many there are in all."""
        sizes = self.poll(size)
        return sum(sizes[: self.index]), sum(sizes)

    def agree(self, what: str, value: Any) -> None:
        for process, other in enumerate(values := self.poll(value)):
            if other != values[0]:
                raise ValueError(
                    f"Every process must have the same {what}; process 0 has {values[0]} and {process} has {other}."
                )

    def ranked(self, values: np.ndarray, ranks: Any) -> np.ndarray:
        """The values at these places, from 0, in the sorted whole. Only counts are sent."""
        if self.count == 1:
            return np.sort(values)[ranks].astype(float)
        keys = np.sort(_ordered(values.astype(float).view(np.int64))).view(np.uint64) ^ np.uint64(
            2**63
        )
        found = np.zeros(len(ranks), np.uint64)
        for shift in range(
            56, -8, -8
        ):  # a byte at a time, the largest key that has at most `rank` below it
            trials = found[:, None] | np.arange(256, dtype=np.uint64) << np.uint64(shift)
            fits = self.sum(np.searchsorted(keys, trials)) <= np.reshape(ranks, (-1, 1))
            found = np.max(trials * fits, axis=1)
        return _ordered((found ^ np.uint64(2**63)).view(np.int64)).view(float)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises an error of any process's in all of them, so that none is left waiting.

        The others hear of it at their next call here, so make one before compiled code that needs them all.
        """
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            if self.count > 1 and not {_TOLD, _LOST} & {*getattr(error, "__notes__", ())}:
                error.add_note(_TOLD if self._tell(error) else _LOST)
            raise
        self.wait()

    def _tell(self, error: Exception) -> bool:
        """Whether the others could be told. After a failure of compiled code, they may be stuck inside it."""
        if isinstance(error, jax.errors.JaxRuntimeError):
            return False
        try:
            self._exchange(_FAILURE + f"{type(error).__name__}: {error}".encode())
        except (ValueError, jax.errors.JaxRuntimeError) as answer:
            return isinstance(answer, PeerError)
        return True

    def _exchange(self, message: bytes) -> list[bytes]:
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        padded = pad_to(np.frombuffer(message, np.uint8), next_power(max(sizes.max(), 4096), 4))
        rows = multihost_utils.process_allgather(padded)
        messages = [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
        for process, other in enumerate(messages):
            if other.startswith(_FAILURE):
                raise PeerError(f"Process {process} failed with {other[1:].decode()}")
        return [other[1:] for other in messages]


ALONE = Peers()


def digest(*trees: Any) -> str:
    """A short stand-in for arrays, by which to tell whether others are the same."""
    sha = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        sha.update(np.ascontiguousarray(leaf).data)
    return sha.hexdigest()[:24]


def _ordered(bits: np.ndarray) -> np.ndarray:
    """Turns the bits of floats into integers that sort as they do, and back."""
    return bits ^ (bits >> 63 & np.int64(2**63 - 1))
