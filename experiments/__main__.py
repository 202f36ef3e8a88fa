"""Lists the studies, or runs one."""

import argparse
import ast
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments import report
from experiments.datasets import DataError, Library
from experiments.lab import Lab
from experiments.studies import STUDIES


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m experiments", description="Reproduce a boosting study."
    )
    parser.add_argument(
        "name",
        nargs="?",
        choices=STUDIES,
        metavar="NAME",
        help="a study; leave it out to list them",
    )
    parser.add_argument(
        "--full", action="store_true", help="the paper's protocol, which can take hours"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="change the size: repeats=20",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="read the data files from here, and download nothing",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )
    parser.add_argument(
        "--fresh", action="store_true", help="measure again what earlier runs have stored"
    )
    return parser


def resized(size: Any, changes: Sequence[str]) -> Any:
    for change in changes:
        field, _, text = change.partition("=")
        try:
            value, old = ast.literal_eval(text), getattr(size, field)
            if isinstance(value, tuple | list) != isinstance(old, tuple):
                raise ValueError
            size = size._replace(**{field: value})
        except (AttributeError, SyntaxError, ValueError):
            sys.exit(
                f"Cannot --set {change}. Give a field and a Python value like its own in {size}."
            )
    return size


def main(arguments: Sequence[str] | None = None) -> None:
    given = parser().parse_args(arguments)
    if given.name is None:
        for name, study in STUDIES.items():
            print(f"{name:20}{str(study.__doc__).splitlines()[0]}")
        return
    study, folder = STUDIES[given.name], given.out / given.name
    size = resized(study.FULL if given.full else study.DEFAULT, given.set)
    lab = Lab(folder / "measurements", Library(given.data), given.fresh)
    try:
        found = study.run(lab, size)
    except DataError as error:
        sys.exit(str(error))
    folder /= ("full" if given.full else "default") + "-changed" * bool(given.set)
    report.write(folder, str(size), found, lab.records)
    print(f"{size}\n\n{found}\n\nWrote table.md, results.csv and figure.png in {folder}")


if __name__ == "__main__":
    main()
