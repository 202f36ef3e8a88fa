"""A study's tables and figure, and the files they go to."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.lab import Record


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def __str__(self) -> str:
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(
            [self.title, "", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)]
        )


class Report(NamedTuple):
    tables: list[Table]
    figure: Figure

    def __str__(self) -> str:
        return "\n\n".join(str(table) for table in self.tables if table.rows)


def write(folder: Path, heading: str, report: Report, records: list[Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "table.md").write_text(f"{heading}\n\n{report}\n", encoding="utf-8")
    report.figure.savefig(folder / "figure.png", dpi=80)
    names = {
        name: None
        for record in records
        for name, value in record.items()
        if not isinstance(value, list)
    }
    with (folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(names), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(records)


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def estimate(values: np.ndarray, form: str = ".4f") -> str:
    """The mean ± its standard error."""
    if not len(values):
        return ""
    return format(values.mean(), form) + (
        f" ± {standard_error(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    )


def panels(titles: Sequence[str], per_row: int = 4, **labels: Any) -> tuple[Figure, list[Axes]]:
    rows, columns = max(1, -(-len(titles) // per_row)), min(len(titles), per_row)
    figure = Figure(figsize=(max(5, 3.6 * columns), 3.1 * rows), layout="constrained")
    all_axes = [
        figure.add_subplot(rows, columns, i + 1, title=title, **labels)
        for i, title in enumerate(titles)
    ]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, all_axes


def dot_plot(axes: Axes, samples: dict[str, np.ndarray]) -> None:
    """Each sample's values, and its mean ± standard error."""
    for i, values in enumerate(samples.values()):
        if len(values):
            axes.plot(values, np.full(len(values), i), "o", color=f"C{i}", alpha=0.3, markersize=4)
            axes.errorbar(
                values.mean(), i, xerr=standard_error(values), fmt="D", color=f"C{i}", capsize=4
            )
    axes.set_yticks(range(len(samples)), list(samples))
    axes.set_ylim(len(samples) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=4)
