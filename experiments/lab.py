"""Keeps every measurement on disk, so that a study resumes where it was interrupted."""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from experiments.datasets import Library

Record = dict[str, Any]


class Lab:
    def __init__(self, folder: Path, library: Library, fresh: bool = False) -> None:
        self._folder, self._fresh, self.library = folder, fresh, library
        self.records: list[Record] = []

    def measure(self, function: Callable[..., Record], *context: Any, **settings: Any) -> Record:
        """The settings joined with `function(*context, **settings)`.

        Only the settings identify a measurement.
        """
        key = json.dumps([function.__name__, settings], sort_keys=True)
        path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
        if self._fresh or not path.exists():
            print(
                function.__name__,
                *(f"{name}={value}" for name, value in settings.items()),
                file=sys.stderr,
            )
            record = {"part": function.__name__} | settings | function(*context, **settings)
            self._folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".tmp")
            unfinished.write_text(json.dumps(record, default=lambda array: array.tolist()))
            unfinished.replace(path)
        self.records.append(json.loads(path.read_text()))
        return self.records[-1]


def column(records: list[Record], name: str, **where: Any) -> np.ndarray:
    """One entry of each record that has these settings."""
    return np.array([record[name] for record in records if where.items() <= record.items()])
