"""Datasets, scores, comparisons and written files, as text for people. `--json` prints the same facts."""

from textwrap import wrap
from typing import Any

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Split, Target, describe_split
from data_pipeline.errors import listing
from data_pipeline.options import flag
from t2g.metrics.definitions import METRICS, metric_label

MAX_LINES = 60

LINE_WIDTH = 100
READ_AS = {
    "text": ("category", "--list, --text"),
    **dict.fromkeys(("number", "bars"), ("number", "--categorical, --date")),
    **dict.fromkeys(("time", "month", "day", "weekday", "hour"), ("time", "--numeric")),
    **dict.fromkeys(("list", "whole", "sequence"), ("list", "--categorical")),
    "words": ("words", "--categorical"),
    "element": ("vector", "--list"),
    "exposure": ("exposure", ""),
    "offset": ("offset", ""),
}
"""For each form of feature: how its column was read, and the flags that most likely put a wrong guess right."""


def dataset_facts(dataset: Dataset) -> dict[str, Any]:
    """What `t2g prepare --json` prints."""
    schema = dataset.schema
    target = schema.target
    facts: dict[str, Any] = {
        "dataset": str(dataset.folder),
        "rows": dataset.rows,
        "split": dataset.split,
        "target": _target_facts(target),
        "targets": list(map(_target_facts, schema.targets)),
        "tables": dataset.tables,
        "columns": [
            {
                "name": feature.name,
                "kind": feature.kind,
                "read_as": READ_AS[feature.form][0],
                "override": READ_AS[feature.form][1],
                "missing_share": feature.missing_share,
                "vocabulary": feature.values,
                "hashed": feature.is_text and feature.buckets > 0,
            }
            for feature in schema.features
        ],
    }
    if schema.is_log:
        # A stored training row of a log is a user, but people count events.
        facts["rows"] = dataset.rows | {"train": target.counts[0]}
        facts["users"] = dataset.rows["train"]
        facts["items"] = schema.features[1].values
    return facts


def _target_facts(target: Target) -> dict[str, Any]:
    facts = {"name": target.name, "task": target.task, "classes": target.classes, "counts": target.counts}
    return facts | {"positive": target.classes[1] if target.task == "binary" else None}


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def describe_dataset(facts: dict[str, Any]) -> str:
    if "slurm_job" in facts:
        return f"SLURM job {facts['slurm_job']} will prepare {facts['dataset']}; its log is {facts['log']}"
    rows = facts["rows"]
    sizes = f"{rows['train']:,} training, {rows['valid']:,} validation and {rows['test']:,} test"
    if "users" in facts:
        return f"{facts['users']:,} users and {facts['items']:,} items\n{sizes} events in {facts['dataset']}"
    lines = _column_table(facts["columns"])
    lines += map(_describe_target, facts["targets"])
    lines.append(f"{sizes} rows in {facts['dataset']}")
    lines.append(_describe_splitting(facts["split"]))
    return "\n".join(lines)


def _describe_splitting(split: Split) -> str:
    if split["kind"] == "given":
        return "the validation and test rows are the given ones"
    text = f"the rows are {describe_split(split, 'train')}"
    return f"{text}: the earliest train, and the latest are scored" if split["kind"] == "time" else text


def _column_table(columns: list[dict[str, Any]]) -> list[str]:
    shown = columns[:MAX_LINES]
    names = [printable(column["name"]) for column in shown]
    width = max(map(len, ["column", *names]))
    lines = [f"{'column':{width}}  kind         read as    override with          missing  vocabulary"]
    for name, column in zip(names, shown, strict=True):
        kind = f"{column['kind']:11}  {column['read_as']:9}  {column['override']:21}"
        line = f"{name:{width}}  {kind}  {column['missing_share']:7.1%}  {column['vocabulary']:10,}"
        lines.append(f"{line}, the rest hashed" if column["hashed"] else line)
    if len(columns) > MAX_LINES:
        lines.append(f"and {len(columns) - MAX_LINES:,} more, which 'prepare --json' lists")
    return lines


def _describe_target(target: dict[str, Any]) -> str:
    text = f"target {target['name']!r}: {target['task']}"
    if target["positive"] is not None:
        share = target["counts"][1] / sum(target["counts"])
        return f"{text}, positive class {target['positive']!r} ({share:.1%} of training rows)"
    if target["classes"]:
        return f"{text}, classes {listing(target['classes'])}"
    return text


def describe_scores(scores: dict[str, Any], split: Split | None = None, rows: str = "test") -> str:
    """The scores in one line. split: the dataset's, if the scores are of its 'valid' or 'test' `rows`."""
    if "targets" in scores:
        return "; ".join(f"{name}: {describe_scores(own, split, rows)}" for name, own in scores["targets"].items())
    parts = []
    for name in METRICS:
        if name in scores:
            value = "undefined" if scores[name] is None else f"{scores[name]:#.4g}"
            ends = scores.get("intervals", {}).get(name)
            parts.append(f"{metric_label(name)} {value}" + (" ({:#.3g} to {:#.3g})".format(*ends) if ends else ""))
    text = f"{', '.join(parts)} on {scores['rows']:,} rows"
    if split:
        text += f", {describe_split(split, rows)}"
    if "all_items" in scores:
        text += f"; among all items, {describe_scores(scores['all_items'])}"
    return text


def describe_evaluation(scores: dict[str, Any]) -> str:
    """The result of `evaluate` as text, with a table of any thresholds."""
    if "slurm_job" in scores:
        return f"SLURM job {scores['slurm_job']} will print the scores in its log, {scores['log']}"
    if "source" in scores:
        lines = [f"{describe_scores(scores)} of {' '.join(scores['source'])}"]
    else:
        lines = [describe_scores(scores, scores["split"])]
    if scores.get("thresholds"):
        lines.append("chosen on validation rows for  threshold  precision  recall  flagged")
    for each in scores.get("thresholds", []):
        shares = ("-" if each[name] is None else f"{each[name]:.1%}" for name in ("precision", "recall", "flagged"))
        lines.append("{:29}  {:9.6g}  {:>9}  {:>6}  {:>7}".format(each["rule"], each["threshold"], *shares))
    return "\n".join(lines)


def describe_pairs(pairs: list[list[str]]) -> str:
    return ", ".join("-".join(pair) for pair in pairs)


def describe_generated(table: dict[str, Any]) -> str:
    written = f"{table['rows']:,} rows in {table['out']}, target {table['target']!r}"
    return f"{written}\ninteracting: {describe_pairs(table['pairs'])}"


def describe_predictions(written: dict[str, Any]) -> str:
    if "slurm_job" in written:
        return f"SLURM job {written['slurm_job']} will write {written['out']}; its log is {written['log']}"
    of_class = f", each the probability of {written['positive']!r}" if "positive" in written else ""
    return f"{written['rows']:,} predictions in {written['out']}{of_class}"


def describe_comparison(comparison: dict[str, Any]) -> str:
    runs = comparison["runs"]
    lines = []
    for position, (run, scores) in enumerate(zip(runs, comparison["scores"], strict=True)):
        options = (f"{flag(name)} {_option(values[position])}" for name, values in comparison["options"].items())
        lines += wrap(
            " ".join([printable(run), *options]), LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False
        )
        changes = {
            each["metric"]: _change(each) for each in comparison["differences"] if position and each["run"] == run
        }
        for name in filter(scores.__contains__, METRICS):
            lines.append(f"  {METRICS[name].label:20}{_score(scores[name]):>10}{changes.get(name, '')}")
    if not comparison["options"]:
        lines.append("The runs have the same options.")
    split = f", {describe_split(comparison['split'])}" if comparison["split"] else ""
    lines.append(
        f"On {comparison['rows']:,} rows{split}.\nEach difference from {runs[0]} has its "
        f"{100 * comparison['confidence']:g}% interval, and a * if that leaves out 0."
    )
    return "\n".join(lines)


def _option(value: Any) -> str:
    if value is None or value == []:
        return "-"
    return printable(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:#.4g}"


def _change(change: dict[str, Any]) -> str:
    if change["difference"] is None:
        return ""
    text = f"  {change['difference']:+#.3g}"
    if change["low"] is None:
        return text
    is_clear = change["low"] > 0 or change["high"] < 0
    return f"{text} ({change['low']:+#.3g} to {change['high']:+#.3g}){' *' * is_clear}"
