"""The report of an item model's run."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from cluster.families.items.description import VERDICT, item_name
from cluster.report.figures import BLUE, ORANGE, canvas, label, svg
from cluster.report.fit_plots import learning
from cluster.report.layout import describe_test_scores, fill
from data_pipeline.dataset.warning_file import read_warnings
from t2g.items.options import ItemOptions

LISTED_ITEMS = 200
DRAWN_ITEMS = 8
MAX_RAYS = 10


def render(run: Path, options: ItemOptions, result: dict[str, Any]) -> str:
    """result: what `explain --json` prints."""
    items = result["items"]
    facts = {
        "options": options,
        "scores": describe_test_scores(run),
        "verdict": VERDICT,
        "warnings": read_warnings(run),
        "items": items[:LISTED_ITEMS],
        "name": item_name,
        "stars": [(item, star(item)) for item in items[:DRAWN_ITEMS]],
    }
    facts |= learning(run, {"valid_ndcg@10": "NDCG@10", "valid_hr@10": "HR@10"}, "validation")
    return fill(__package__, "items.html", facts)


@svg
def star(item: dict[str, Any]) -> Axes:
    """The item on the left, with a ray to each of its neighbours on the right."""
    neighbours = item["neighbours"][:MAX_RAYS]
    strongest = max(abs(neighbour["strength"]) for neighbour in neighbours) or 1
    middle = (len(neighbours) - 1) / 2
    axes = canvas(5.2, 0.5 + 0.24 * len(neighbours))
    for height, neighbour in enumerate(neighbours):
        width = 0.4 + 3 * max(0, neighbour["strength"]) / strongest
        axes.plot([0, 1], [middle, height], color=ORANGE, linewidth=width)
        axes.plot(1, height, "o", color=BLUE)
        axes.text(1.08, height, label(item_name(neighbour)), va="center")
    axes.plot(0, middle, "o", color=BLUE, markersize=10)
    axes.text(-0.1, middle, label(item_name(item)), ha="right", va="center")
    axes.set(xlim=(-1.7, 2.7), ylim=(len(neighbours) - 0.4, -0.6))
    axes.axis("off")
    return axes
