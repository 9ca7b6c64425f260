"""The report of an item model's run."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from cluster.core.run_folder import RunRecord
from cluster.report import summaries
from cluster.report.figures import BLUE, ORANGE, canvas, label, svg
from cluster.report.fit_plots import learning
from cluster.report.layout import fill
from t2g.items.options import ItemOptions

LISTED, DRAWN, MOST_RAYS = 200, 8, 10


def render(run: Path, options: ItemOptions, result: dict[str, Any]) -> str:
    """result: what `explain --json` prints."""
    test, items = RunRecord.load(run).test, result["items"]
    facts: dict[str, Any] = {"options": options, "scores": test and f"test {summaries.describe_scores(test)}"}
    facts |= {"items": items[:LISTED], "name": summaries.item_name, "verdict": summaries.verdict(result)}
    facts["stars"] = [(item, star(item)) for item in items[:DRAWN]]
    return fill(
        __package__,
        "items.html",
        facts | learning(run, {"valid_ndcg@10": "NDCG@10", "valid_hr@10": "HR@10"}, "validation"),
    )


@svg
def star(item: dict[str, Any]) -> Axes:
    neighbours = item["neighbours"][:MOST_RAYS]
    axes, strongest = canvas(5.2, 0.5 + 0.24 * len(neighbours)), max(abs(x["strength"]) for x in neighbours) or 1
    middle = (len(neighbours) - 1) / 2
    for place, other in enumerate(neighbours):
        axes.plot([0, 1], [middle, place], color=ORANGE, linewidth=0.4 + 3 * max(0, other["strength"]) / strongest)
        axes.plot(1, place, "o", color=BLUE)
        axes.text(1.08, place, label(summaries.item_name(other)), va="center")
    axes.plot(0, middle, "o", color=BLUE, markersize=10)
    axes.text(-0.1, middle, label(summaries.item_name(item)), ha="right", va="center")
    axes.set(xlim=(-1.7, 2.7), ylim=(len(neighbours) - 0.4, -0.6))
    axes.axis("off")
    return axes
