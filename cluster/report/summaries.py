"""The results of commands, as text for people. `--json` prints the same facts."""

from dataclasses import asdict
from typing import Any

from data_pipeline.core.errors import listing
from data_pipeline.core.options import flag
from data_pipeline.dataset.folder import Dataset
from t2g.metrics import METRICS, metric_label

MOST_LINES = 60
LISTED_PAIRS = 10


def dataset_facts(dataset: Dataset) -> dict[str, Any]:
    schema, target = dataset.schema, dataset.schema.target
    columns = [
        {
            "name": feature.name,
            "kind": feature.kind,
            "missing_share": feature.missing_share,
            "vocabulary": feature.values,
            "hashed": feature.form == "text" and feature.buckets > 0,
        }
        for feature in schema.features
    ]
    facts = {key: value for key, value in asdict(target).items() if key in ("name", "task", "classes", "counts")}
    facts["positive"] = target.classes[1] if target.task == "binary" else None
    result: dict[str, Any] = {"dataset": str(dataset.folder), "rows": dataset.rows, "target": facts, "columns": columns}
    if schema.is_log:
        result |= {"rows": dataset.rows | {"train": target.counts[0]}, "users": dataset.rows["train"]}
        result["items"] = schema.features[1].values
    return result


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def describe_dataset(facts: dict[str, Any]) -> str:
    if "slurm_job" in facts:
        return f"SLURM job {facts['slurm_job']} will prepare {facts['dataset']}; its log is {facts['log']}"
    columns, target, rows = facts["columns"], facts["target"], facts["rows"]
    sizes = f"{rows['train']:,} training, {rows['valid']:,} validation and {rows['test']:,} test"
    if "users" in facts:
        return f"{facts['users']:,} users and {facts['items']:,} items\n{sizes} events in {facts['dataset']}"
    names = [printable(column["name"]) for column in columns]
    width = max(map(len, ["column", *names[:MOST_LINES]]))
    lines = [f"{'column':{width}}  kind         missing  vocabulary"]
    for name, column in zip(names[:MOST_LINES], columns, strict=False):
        vocabulary = f"{column['vocabulary']:10,}{', the rest hashed' if column['hashed'] else ''}"
        lines.append(f"{name:{width}}  {column['kind']:11}  {column['missing_share']:7.1%}  {vocabulary}")
    if len(columns) > MOST_LINES:
        lines.append(f"and {len(columns) - MOST_LINES:,} more, which 'prepare --json' lists")
    about = f"target {target['name']!r}: {target['task']}"
    if target["positive"] is not None:
        about += f", positive class {target['positive']!r} ({target['counts'][1] / rows['train']:.1%} of training rows)"
    elif target["classes"]:
        about += f", classes {listing(target['classes'])}"
    return "\n".join([*lines, about, f"{sizes} rows in {facts['dataset']}"])


def describe_scores(scores: dict[str, Any]) -> str:
    known = (key for key in METRICS if key in scores)
    parts = (
        f"{metric_label(key)} {'undefined' if scores[key] is None else format(scores[key], '#.4g')}" for key in known
    )
    text = f"{', '.join(parts)} on {scores['rows']:,} rows"
    return f"{text}; among all items, {describe_scores(scores['all_items'])}" if "all_items" in scores else text


def _describe_unfinished(run: dict[str, Any]) -> str:
    state = "queued" if run.get("queued") else run["state"]
    if run["fingerprint"] is None:
        lines = [f"{state}; the dataset is not prepared yet"]
    else:
        saved = f"newest checkpoint at step {run['checkpoint_step']:,}" if run["checkpoint_step"] else "no checkpoint"
        planned = f" of {run['steps']:,}" if run["steps"] else ""
        lines = [f"{state} at step {run['step']:,}{planned}; {saved}"]
    if run["loss"] is not None:
        workers = f"{run['workers']} {run['device'].upper()} worker(s) on each of {run['nodes']} node(s)"
        lines.append(f"{run['rows_per_second']:,.0f} rows/s with {workers}; training loss {run['loss']:.4f}")
    if run["valid"]:
        lines.append(f"best validation, at step {run['best_step']:,}: {describe_scores(run['valid'])}")
    if "slurm_job" in run:
        lines.append(
            f"SLURM job {run['slurm_job']} is {(run['slurm_state'] or 'over').lower()}; its log is {run['log']}"
        )
    if run["error"]:
        lines.append(f"cause: {run['error']}")
    return "\n".join(lines if run["state"] == "running" else [*lines, "'t2g resume' goes on with it"])


def describe_run(run: dict[str, Any]) -> str:
    if run["state"] != "finished":
        return _describe_unfinished(run)
    lines = [
        f"{run['state']} after {run['step']:,} steps at {run['rows_per_second']:,.0f} rows/s; "
        f"the best model is that of step {run['best_step']:,}",
        f"validation: {describe_scores(run['valid'])}",
    ]
    if fit := run["fit"]:
        penalties = " ".join(
            f"{flag(name)} {fit[name]:.3g}" for name in fit if "lambda" in name and fit[name] is not None
        )
        ending = "finished" if fit["converged"] else "did not converge, and ended"
        lines[0] = f"{ending} with {fit['groups']:,} group(s) and {fit['rank']} factor(s), at {penalties}"
    if run["test"]:
        lines.append(f"test:       {describe_scores(run['test'])}")
    return "\n".join([*lines, f"model and metrics in {run['run']}"])


def _pairs(pairs: list[list[str]]) -> str:
    return ", ".join(map("-".join, pairs))


def describe_generated(table: dict[str, Any]) -> str:
    return (
        f"{table['rows']:,} rows in {table['out']}, target {table['target']!r}\ninteracting: {_pairs(table['pairs'])}"
    )


def describe_predictions(written: dict[str, Any]) -> str:
    return f"{written['rows']:,} predictions in {written['out']}"


def _verdict_on_groups(explanation: dict[str, Any]) -> str:
    pairs, confirmed = explanation["pairs"], sum(pair["confirmed"] for pair in explanation["pairs"])
    if not pairs:
        return "No interaction between groups is confirmed: the model has none."
    if not confirmed:
        return f"No interaction is confirmed, among the model's {len(pairs):,} pair(s). A weak one may need more rows."
    return (
        f"Of the model's {len(pairs):,} pair(s) of groups, resampling confirms {confirmed}. "
        f"The chance that any of those is false is held to {100 * explanation['error_rate']:g}%."
    )


def verdict(explanation: dict[str, Any]) -> str:
    if "items" in explanation:
        return "These are the model's links among items that share users. None is tested, and none shows a cause."
    if "groups" in explanation:
        return _verdict_on_groups(explanation)
    pairs, rows = explanation["pairs"], "test" if explanation["split"] == "test" else "validation"
    tested, confirmed = sum(pair["p_value"] is not None for pair in pairs), sum(pair["confirmed"] for pair in pairs)
    if not pairs:
        return "The table has one column to predict from, so nothing can interact."
    if not tested:
        return f"No interaction is confirmed: there are too few {rows} rows to test any."
    if not confirmed:
        return (
            f"No interaction is confirmed. On the {rows} rows, none of the {tested} strongest pairs does more than "
            "its columns do apart. A weak interaction may need more rows to show."
        )
    return (
        f"Of the {tested} strongest pairs, the {rows} rows confirm {confirmed}. "
        f"The chance that any of those is false is held to {100 * explanation['error_rate']:g}%."
    )


def evidence(pair: dict[str, Any]) -> str:
    return "confirmed" if pair["confirmed"] else "not tested" if pair["p_value"] is None else "not confirmed"


def p_value(pair: dict[str, Any]) -> str:
    return "" if (chance := pair["p_value"]) is None else "< 1e-9" if chance < 1e-9 else f"{chance:.2g}"


def item_name(item: dict[str, Any]) -> str:
    return item.get("title") or item["item"]


def _describe_neighbours(explanation: dict[str, Any]) -> str:
    lines = [
        printable(f"{item_name(item)}: {'; '.join(map(item_name, item['neighbours'][:3]))}")
        for item in explanation["items"][:LISTED_PAIRS]
    ]
    files = f"every item's neighbours in {explanation['neighbours']}", f"report in {explanation['report']}"
    return "\n".join([*lines, verdict(explanation), *files])


def describe_explanation(explanation: dict[str, Any]) -> str:
    if "items" in explanation:
        return _describe_neighbours(explanation)
    shown = [pair for i, pair in enumerate(explanation["pairs"]) if i < LISTED_PAIRS or pair["confirmed"]]
    names = [f"{printable(pair['left'])} x {printable(pair['right'])}" for pair in shown]
    width, graph = max(map(len, ["pair", *names])), any("graph_weight" in pair for pair in shown)
    lines = [f"{'pair':{width}}  strength  {'graph weight  ' * graph}evidence"] if shown else []
    for name, pair in zip(names, shown, strict=True):
        weight = f"{pair['graph_weight']:12.3f}  " if graph else ""
        lines.append(f"{name:{width}}  {pair['strength']:8.3f}  {weight}{evidence(pair)}")
    if "groups" in explanation:
        lines.append(f"chosen groups: {listing([group['name'] for group in explanation['groups']]) or 'none'}")
    lines.append(verdict(explanation))
    if "communities" in explanation:
        lines.append(f"the graph's communities, for --groups, in {explanation['communities']}")
    return "\n".join([*lines, f"report in {explanation['report']}"])


def describe_demo(demo: dict[str, Any]) -> str:
    lines = [f"predictions for new rows in {demo['predictions']}", f"planted pairs: {_pairs(demo['planted'])}"]
    return "\n".join([describe_run(demo), *lines, describe_explanation(demo)])
