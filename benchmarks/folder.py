"""Reads data sets from a folder of NAME.csv.gz files. docs/accuracy.md lists their sources."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd


def parser(description: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    """For `--data DIR` and the cases to run, which default to all of `names`."""
    known = list(names)

    def case(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(
                f"there is no case {name!r}; choose from {', '.join(known)}"
            )
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="a folder of NAME.csv.gz files"
    )
    parser.add_argument(
        "names", nargs="*", type=case, default=known, metavar="CASE", help=", ".join(known)
    )
    return parser


def read(folder: Path, name: str) -> pd.DataFrame:
    """A table whose text columns are numeric codes, so that every library sees the same numbers."""
    path = folder / f"{name}.csv.gz"
    if not path.exists():
        raise SystemExit(
            f"{path} is missing. docs/accuracy.md says where to get it and which columns it needs."
        )
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    for column in table.select_dtypes(exclude="number").columns.difference(["split"]):
        table[column] = pd.Series(pd.factorize(table[column], sort=True)[0]).replace(-1, np.nan)
    return table


def features(table: pd.DataFrame, *targets: str) -> np.ndarray:
    """Every column but the targets and the published split."""
    return table.drop(columns=[*targets, "split"], errors="ignore").to_numpy(float)
