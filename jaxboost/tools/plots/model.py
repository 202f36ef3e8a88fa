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
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Record = dict[str, Any]  # a node, as JSON from `model.dump`
Place = tuple[float, int]  # a box's column and level

MAX_LETTERS = 20  # in a line of a node's box
COLUMN_INCHES = 1.75
LEVEL_INCHES = 1.25
MAX_BOXES = 128


def plot_importance(model: Model, kind: str = "gain", *, top: int = 20) -> "Figure":
    """Bars of `model.feature_importance(kind)` for the `top` features."""
    importance = model.feature_importance(kind)
    shown = np.argsort(-importance, kind="stable")[: check_integer("top", top, 1)]
    figure, (axes,) = panels(1)
    figure.set_size_inches(6.4, 1 + 0.28 * len(shown))
    axes.barh(range(len(shown)), importance[shown])
    axes.set_yticks(range(len(shown)), [literal(_clip(model.schema.labels[j], 40)) for j in shown])
    xlabel = "total gain" if kind == "gain" else "splits"
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel=xlabel, axisbelow=True)
    axes.yaxis.grid(False)
    return figure


def plot_tree(model: Model, tree: int = 0, *, max_depth: int | None = 3) -> "Figure":
    """Entry `tree` of `model.dump()["trees"]`, down to `max_depth`.

    Leaves show what they add to the raw score.
    """
    model = model.on_host()
    forest = model.forest
    if not len(forest.n_splits):
        raise ValueError("This model has no trees to plot.")
    tree = check_integer("tree", tree, 0, len(forest.n_splits) - 1)
    records = node_records(model, Nodes.of(forest)[tree], forest.shrunk_values())
    depth = len(records) if max_depth is None else check_integer("max_depth", max_depth, 0)
    places = _places(records, depth)

    figure, (axes,) = panels(1)
    for node, place in places.items():
        record = records[node]
        opened = record.get("left") in places
        caption, colour = literal(_caption(model, record, opened)), _colour(record, opened)
        box = {"boxstyle": "round,pad=0.4", "edgecolor": "0.6", "facecolor": colour}
        axes.text(*place, caption, ha="center", va="center", fontsize=9, bbox=box)
        if opened:
            for side, answer in (("left", "yes"), ("right", "no")):
                label = f"{answer} or missing" if record["missing"] == side else answer
                _draw_branch(axes, place, places[record[side]], label)

    columns, levels = np.max(list(places.values()), axis=0) + 1
    figure.set_size_inches(max(3, COLUMN_INCHES * columns), 0.4 + LEVEL_INCHES * levels)
    title = f"tree {tree}"
    if forest.width < model.n_outputs:
        title += f", output {forest.output[tree]}"
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(levels - 0.5, -0.5), title=title)
    axes.axis("off")
    return figure


def _draw_branch(axes: "Axes", parent: Place, child: Place, label: str) -> None:
    x, y = np.transpose([parent, child])
    axes.plot(x, y, color="0.6", linewidth=1)
    box = {"color": "white", "pad": 1}
    axes.text(x.mean(), y.mean(), label, ha="center", va="center", size=8, color="0.35", bbox=box)


def _places(records: list[Record], max_depth: int) -> dict[int, Place]:
    """Of each node shown. The lowest nodes take a column each, and parents sit between."""
    depths, lowest, pending = {}, [], [(0, 0)]
    while pending:
        node, depth = pending.pop()
        depths[node] = depth
        if "left" in records[node] and depth < max_depth:
            pending += [(records[node]["right"], depth + 1), (records[node]["left"], depth + 1)]
        else:
            lowest.append(node)
    if len(lowest) > MAX_BOXES:
        raise ValueError(
            f"That would be {len(lowest):,} boxes wide, and {MAX_BOXES} fit. Lower max_depth."
        )
    columns = {node: float(column) for column, node in enumerate(lowest)}
    for node in sorted(depths.keys() - columns.keys(), reverse=True):
        columns[node] = (columns[records[node]["left"]] + columns[records[node]["right"]]) / 2
    return {node: (columns[node], depth) for node, depth in depths.items()}


def _colour(record: Record, opened: bool) -> str:
    if opened:
        return "#dbe9f6"
    return "#fdebd0" if "value" in record else "0.95"


def _caption(model: Model, record: Record, opened: bool) -> str:
    if "value" in record:
        lines = _wrap(", ".join(f"{value:+.3g}" for value in record["value"]))
    elif opened:
        question = _question(record, model.schema.kinds[record["column"]])
        lines = [_clip(record["feature"], MAX_LETTERS), *_wrap(question)]
    else:
        lines = ["more splits"]
    return "\n".join([*lines, f"weight {record['weight']:.6g}"])


def _question(record: Record, kind: str) -> str:
    if kind == "category":
        labels = [_clip(label, MAX_LETTERS - 6) for label in record["categories"]]
        more = [f"{len(labels) - 2} more"] if len(labels) > 3 else labels[2:]
        return f"in {{{', '.join(labels[:2] + more)}}}" if labels else "is missing"
    threshold = float(record["threshold"])
    if threshold == np.inf:
        return "is present"
    if kind == "time":
        return f"≤ {np.datetime64(int(threshold), 'us').astype('M8[s]').item()}"
    return f"≤ {threshold / 1e6:.6g} s" if kind == "duration" else f"≤ {threshold:.6g}"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, MAX_LETTERS, max_lines=2, placeholder=" …")


def _clip(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"
