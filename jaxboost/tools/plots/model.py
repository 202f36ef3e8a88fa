"""Figures of a model: one of its trees, and its features' importance."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.checks import check_integer
from jaxboost.model.explain import node_records
from jaxboost.model.model import Model
from jaxboost.model.nodes import Nodes
from jaxboost.tools.plots.canvas import literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]

_LETTERS = 20  # in a line of a node's box
_INCHES = 1.75, 1.25  # for each column and level of boxes
_MOST_BOXES = 128


def plot_importance(model: Model, kind: str = "gain", *, top: int = 20) -> "Figure":
    """Bars of `model.feature_importance(kind)` for the `top` features."""
    importance = model.feature_importance(kind)
    shown = np.argsort(-importance, kind="stable")[: check_integer("top", top, 1)]
    figure, (axes,) = panels(1)
    figure.set_size_inches(6.4, 1 + 0.28 * len(shown))
    axes.barh(range(len(shown)), importance[shown])
    axes.set_yticks(range(len(shown)), [literal(_clip(model.schema.labels[j], 40)) for j in shown])
    axes.set(
        ylim=(len(shown) - 0.4, -0.6),
        xlabel="total gain" if kind == "gain" else "splits",
        axisbelow=True,
    )
    axes.yaxis.grid(False)
    return figure


def plot_tree(model: Model, tree: int = 0, *, max_depth: int | None = 3) -> "Figure":
    """Entry `tree` of `model.dump()["trees"]`, down to `max_depth`. Leaves show what they add to the raw score."""
    model = model.on_host()
    forest = model.forest
    if not len(forest.n_splits):
        raise ValueError("This model has no trees to plot.")
    tree = check_integer("tree", tree, 0, len(forest.n_splits) - 1)
    records = node_records(model, Nodes.of(forest)[tree], forest.shrunk_values())
    places = _places(
        records, len(records) if max_depth is None else check_integer("max_depth", max_depth, 0)
    )
    figure, (axes,) = panels(1)
    for node, place in places.items():
        record = records[node]
        opened = record.get("left") in places
        box = {
            "boxstyle": "round,pad=0.4",
            "edgecolor": "0.6",
            "facecolor": _colour(record, opened),
        }
        axes.text(
            *place,
            literal(_caption(model, record, opened)),
            ha="center",
            va="center",
            fontsize=9,
            bbox=box,
        )
        for side, answer in (("left", "yes"), ("right", "no")) if opened else ():
            ends = np.array([place, places[record[side]]])
            middle = ends[:, 0].mean(), ends[:, 1].mean()
            axes.plot(*ends.T, color="0.6", linewidth=1)
            label = answer + " or missing" * (record["missing"] == side)
            backing = {"color": "white", "pad": 1}
            axes.text(
                *middle, label, ha="center", va="center", fontsize=8, color="0.35", bbox=backing
            )
    columns, levels = np.max(list(places.values()), axis=0) + 1
    figure.set_size_inches(max(3, _INCHES[0] * columns), 0.4 + _INCHES[1] * levels)
    output = f", output {forest.output[tree]}" * (forest.width < model.n_outputs)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(levels - 0.5, -0.5), title=f"tree {tree}{output}")
    axes.axis("off")
    return figure


def _places(records: list[Record], max_depth: int) -> dict[int, tuple[float, int]]:
    """The column and level of each node shown. The lowest nodes take a column each, and parents sit between."""
    depths, lowest, pending = {}, [], [(0, 0)]
    while pending:
        node, depth = pending.pop()
        depths[node] = depth
        if "left" in records[node] and depth < max_depth:
            pending += [(records[node]["right"], depth + 1), (records[node]["left"], depth + 1)]
        else:
            lowest.append(node)
    if len(lowest) > _MOST_BOXES:
        raise ValueError(
            f"That would be {len(lowest):,} boxes wide, and {_MOST_BOXES} fit. Lower max_depth."
        )
    columns = {node: float(column) for column, node in enumerate(lowest)}
    for node in sorted(depths.keys() - columns.keys(), reverse=True):
        columns[node] = (columns[records[node]["left"]] + columns[records[node]["right"]]) / 2
    return {node: (columns[node], depth) for node, depth in depths.items()}


def _colour(record: Record, opened: bool) -> str:
    return "#dbe9f6" if opened else "#fdebd0" if "value" in record else "0.95"


def _caption(model: Model, record: Record, opened: bool) -> str:
    if "value" in record:
        lines = _wrap(", ".join(f"{value:+.3g}" for value in record["value"]))
    elif opened:
        lines = [
            _clip(record["feature"], _LETTERS),
            *_wrap(_question(record, model.schema.kinds[record["column"]])),
        ]
    else:
        lines = ["more splits"]
    return "\n".join([*lines, f"weight {record['weight']:.6g}"])


def _question(record: Record, kind: str) -> str:
    if kind == "category":
        labels = [_clip(label, _LETTERS - 6) for label in record["categories"]]
        more = [f"{len(labels) - 2} more"] if len(labels) > 3 else labels[2:]
        return f"in {{{', '.join(labels[:2] + more)}}}" if labels else "is missing"
    threshold = float(record["threshold"])
    if threshold == np.inf:
        return "is present"
    if kind == "time":
        return f"≤ {np.datetime64(int(threshold), 'us').astype('M8[s]').item()}"
    return f"≤ {threshold / 1e6:.6g} s" if kind == "duration" else f"≤ {threshold:.6g}"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _LETTERS, max_lines=2, placeholder=" …")


def _clip(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"
