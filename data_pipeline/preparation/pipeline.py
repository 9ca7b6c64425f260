"""From source files to a dataset folder, in passes over their parts: survey, fit, encode, and seal the shards."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import SPLITS, Dataset, Shard, write_manifest
from data_pipeline.dataset.schema import Feature, Schema
from data_pipeline.encoding.coders import TextCoder
from data_pipeline.encoding.encoder import DATE_PARTS
from data_pipeline.encoding.labels import class_counts, report_left_out
from data_pipeline.encoding.outliers import Extremes
from data_pipeline.encoding.spellings import DATES
from data_pipeline.encoding.survey import shared_evidence
from data_pipeline.preparation.checks.suspects import warn_of_leaks, warn_of_rounded_ids, warn_of_row_numbers
from data_pipeline.preparation.counting import commonest
from data_pipeline.preparation.fitting import (
    SAMPLE_ROWS,
    fit_encoder,
    fit_target,
    min_count,
    read_sample,
    sampled_share,
)
from data_pipeline.preparation.journal import Journal, Spread, in_threads
from data_pipeline.preparation.passes import Part, Passes, load_encoder
from data_pipeline.preparation.roles import assign_roles
from data_pipeline.preparation.shards import shard_of
from data_pipeline.preparation.splits import TEST, TRAIN, VALID, TimeSplitter, shares
from data_pipeline.preparation.user_item.preparation import open_log, prepare_log
from data_pipeline.preparation.workspace import begin, preparing_in
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.file_splits import cuts, grouped, stretches
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.sources import as_sources, refuse_repeats
from data_pipeline.readers.table import Table, match_name
from data_pipeline.readers.text import CutInQuotes
from data_pipeline.storage.atomic import SCRATCH
from data_pipeline.storage.locations import absolute, location, remove
from data_pipeline.storage.spills import Extent, read_spilled

SCRATCH_VERSION = 3
"""Unfinished work in another form is begun afresh."""


def prepare(
    sources: str | Path | Sequence[str | Path], out: str | Path, options: PrepareOptions, spread: Spread = in_threads
) -> None:
    """Write the dataset folder `out` from files, folders or globs. If it is interrupted, the same call goes on.

    spread: runs the tasks of a pass. Where they run does not change the dataset.
    """
    sources = as_sources(sources)
    if options.user:
        return prepare_log(sources, location(out), options)
    job = _Preparation(sources, location(absolute(out)), options)
    with preparing_in(location(out)):
        journal = Journal(begin(job.passes.out, job.passes.identity), spread)
        uncut: set[str] = set()
        while True:
            try:
                job.survey(journal, job.cut(journal, uncut), len(uncut))
                break
            except CutInQuotes as error:
                log.info(f"{error} has values that span lines, so it is read as one part.")
                uncut.add(str(error))
        job.plan_split(journal)
        job.encode(journal, job.fit(journal))
        job.review()
    load_encoder.cache_clear()


def check_sources(sources: Sequence[str], out: Path, options: PrepareOptions) -> list[str]:
    """Raise those errors of `prepare` that the files' first lines show. Returns the columns to predict from."""
    return open_log(sources, options).names if options.user else _Preparation(sources, out, options).roles.features


def _by_key(extents: Iterable[tuple[int, Extent]]) -> dict[int, list[Extent]]:
    groups = defaultdict(list)
    for key, extent in extents:
        groups[key].append(extent)
    return dict(sorted(groups.items()))


def _bytes(extents: Iterable[Extent]) -> int:
    return sum(stop - start for _, start, stop in extents)


class _Preparation:
    def __init__(self, sources: Sequence[str | Path], out: Path, options: PrepareOptions) -> None:
        self.sources, self.options, self.part_bytes = sources, options, int(options.part_megabytes * 1e6)
        self.main = Table(sources, options, Expected(tuple(filter(None, [options.target]))))
        first = self.main.files[0]
        self.roles = assign_roles(first, options)
        self.positional = () if first.has_header else tuple(first.own_names)
        expected = Expected(tuple(first.names), self.positional)
        separate = {VALID: options.valid, TEST: options.test}
        self.tables = {TRAIN: self.main} | {
            i: Table(given, options, expected) for i, given in separate.items() if given
        }
        files = [file for table in self.tables.values() for file in table.files]
        refuse_repeats([file.file for file in files])
        for table in self.tables.values():
            table.require(self.roles.columns)
        for file in files[1:]:
            if extra := [name for name in file.names if match_name(name, first.names) is None]:
                log.warning(f"{file.file.path}: left out {listing(extra)}, which {first.file.path} lacks.")
        # Polars's version counts, because its hash decides which counts are totalled together.
        facts = [(absolute(x.file.path), x.file.size, x.file.modified, x.file.partition) for x in files]
        sizes = {split: len(table.files) for split, table in self.tables.items()}
        known = (
            facts,
            sizes,
            replace(options, valid=(), test=()),
            version("table2graph"),
            pl.__version__,
            SCRATCH_VERSION,
        )
        identity = hashlib.sha256(ascii(known).encode()).hexdigest()
        self.passes = Passes(options, self.roles, out, out / SCRATCH, identity, len(self.main.files) > 1)

    def cut(self, journal: Journal, uncut: set[str]) -> list[Part]:
        """uncut: the paths of files to read whole."""
        files = [(split, file) for split, table in self.tables.items() for file in table.files]
        places = [cuts(file.file, file.encoding, self.part_bytes) for _, file in files]
        spans = [(file.file, *span) for (_, file), own in zip(files, places, strict=True) for span in pairwise(own)]
        lines = iter(list(journal.run("scan", [partial(self.passes.scan, *span) for span in spans])))
        found: dict[int, list[Any]] = defaultdict(list)
        for (split, file), own in zip(files, places, strict=True):
            pieces = list(stretches(file, own, lines))
            found[split] += list(stretches(file, [], lines)) if str(file.file.path) in uncut else pieces
        parts = ((split, part) for split, pieces in found.items() for part in grouped(pieces, self.part_bytes))
        return [Part(number, *each) for number, each in enumerate(parts)]

    def survey(self, journal: Journal, parts: list[Part], attempt: int) -> None:
        """Count the rows, and decide from all of them what each column holds. The draft has no statistics yet."""
        self.surveys, target = self.passes.new_surveys()
        styles, oddities = self.passes.new_styles(), CellWarnings()
        tasks = [partial(self.passes.survey, part) for part in parts]
        left_out, rows = Counter[str](), Counter[int]()
        self.parts: list[Part] = []
        self.labelled: list[int] = []
        spellings = []
        results = journal.run(f"survey {attempt + 1}" if attempt else "survey", tasks, [part.bytes for part in parts])
        for part, found in zip(parts, results, strict=True):
            for name, survey in self.surveys.items():
                survey.merge(found["columns"][name])
            for name, style in styles.items():
                style.merge(found["styles"][name])
            target.merge(found["target"])
            oddities.merge(found["oddities"])
            left_out.update(found["left_out"])
            self.parts.append(replace(part, row=rows[part.table], kept=found["kept"]))
            self.labelled.append(found["rows"])
            rows[part.table] += found["rows"] + sum(found["left_out"].values())
            spellings.append(found["target"][1] if self.options.split == "stratified" else {})
        for split, table in self.tables.items():
            if not any(count for part, count in zip(parts, self.labelled, strict=True) if part.table == split):
                raise InputError(f"{table.name} has no rows{' with a label' if rows[split] else ''}.")
        report_left_out(left_out)
        oddities.report()
        differences = {name: difference for name, style in styles.items() if (difference := style.difference())}
        self.passes = replace(self.passes, differences=differences)
        self.evidence = shared_evidence([*self.surveys.values(), target.column])
        features = tuple(feature for name in self.roles.features for feature in self._features(name))
        decided = target.decide(self.main.name, self.options, self.evidence, differences.get(target.name) == "flag")
        missing = self.options.missing
        as_floats = [f"{text}.0" for text in missing if re.fullmatch(r"-?\d+", text)]
        self.draft = Schema(
            features, replace(decided, weight=self.roles.weight), self.positional, (*missing, *as_floats)
        )
        self.class_counts = [class_counts(each, decided) for each in spellings]

    def _features(self, name: str) -> list[Feature]:
        forced = self.roles.forced.get(name)
        if forced == "categorical":
            return [Feature(name, name, "text")]
        trial = self.surveys[name].decide(forced == "numeric")
        if trial is None:
            self.surveys[name].explain_text()
            return [Feature(name, name, "text")]
        spelling = trial.convention(self.options, self.evidence)
        if trial.notation is not DATES:
            return [Feature(name, name, "bars" if self.options.protocol == "bars" else "number", spelling)]
        parts: Any = DATE_PARTS[:1] if forced else DATE_PARTS
        return [Feature(name if part == "time" else f"{name}:{part}", name, part, spelling) for part in parts]

    def plan_split(self, journal: Journal) -> None:
        options, target = self.options, self.draft.target
        if options.split == "stratified" and not target.classes:
            raise InputError(f"--split stratified needs classes, but {target.name!r} is a regression target.")
        counts = np.array(self.class_counts if options.split == "stratified" else [[n] for n in self.labelled])
        counts[[part.table != TRAIN for part in self.parts]] = 0
        before = (counts.cumsum(axis=0) - counts).tolist()
        self.parts = [replace(part, before=own) for part, own in zip(self.parts, before, strict=True)]
        self.passes = replace(self.passes, draft=self.draft, strata=counts.sum(axis=0).tolist())
        if self.roles.weight is not None:
            spelling = self.surveys[self.roles.weight].numbers.convention(options, self.evidence)
            self.passes = replace(self.passes, weight_spelling=spelling)
        if self.roles.time is not None:
            survey = self.surveys[self.roles.time]
            trial = survey.dates if survey.dates.read > survey.numbers.read else survey.numbers
            self.passes = replace(self.passes, time_reading=(trial.notation, trial.convention(options, self.evidence)))
            samples = self._over_main(journal, "order", self.passes.order, SAMPLE_ROWS / int(counts.sum()))
            self.passes = replace(self.passes, by_time=TimeSplitter(np.concatenate(samples), shares(options)))

    def _over_main(self, journal: Journal, activity: str, task: Any, share: float) -> list[Any]:
        main = [part for part in self.parts if part.table == TRAIN]
        return list(journal.run(activity, [partial(task, part, share) for part in main], [x.bytes for x in main]))

    def fit(self, journal: Journal) -> np.ndarray:
        """Stores the encoder. Returns the rows (parts, splits) that each part gives to each split."""
        options, passes, fractions, rows = self.options, self.passes, shares(self.options), sum(self.passes.strata)
        found = self._over_main(journal, "fit", passes.fit, sampled_share(self.draft, rows * fractions[TRAIN]))
        sizes = np.eye(len(SPLITS), dtype=np.int64)[[part.table for part in self.parts]] * np.c_[self.labelled]
        sizes[: len(found)] = [each["sizes"] for each in found]
        if (sizes.sum(axis=0)[fractions > 0] == 0).any() or (training := int(sizes[:, TRAIN].sum())) < 2:
            what = f"distinct values of {self.roles.time!r}" if self.roles.time else f"rows ({rows})"
            raise InputError(f"{self.main.name} has too few {what} to split into training, validation and test rows.")
        if not (weight := sum(each["weight"] for each in found) / training):
            raise InputError(f"{self.main.name}: every training row has a weight of 0.")
        target = replace(fit_target(found, self.draft.target, self.main.name), mean_weight=float(f"{weight:.6g}"))
        draft = replace(self.draft, target=target)
        partitions = list(_by_key(extent for each in found for extent in each["counts"]).values())
        count = min(len(found), len(partitions))
        tasks = [partial(passes.total, i, partitions[i::count], min_count(options, training)) for i in range(count)]
        totals = read_spilled(passes.scratch, (extent for each in journal.run("total", tasks) for extent in each))
        frequent = commonest(map(pl.DataFrame, totals), options.max_vocabulary + 1)
        sample = read_sample(found, passes.scratch)
        fit_encoder(found, frequent, training, draft, options, sample).save(passes.out)
        self.row_numbers = warn_of_row_numbers(draft, sample, rows, self.roles.time)
        warn_of_rounded_ids(draft, sample)
        return sizes

    def encode(self, journal: Journal, sizes: np.ndarray) -> None:
        passes, ends = self.passes, sizes.cumsum(axis=0)
        self.oddities, self.extremes = CellWarnings(), Extremes(self.roles.target)
        starts, totals = (ends - sizes).tolist(), ends[-1].tolist()
        tasks = [partial(passes.encode, part, totals, starts[part.number]) for part in self.parts]
        extents = []
        for found in journal.run("encode", tasks, [part.bytes for part in self.parts]):
            self.oddities.merge(found["oddities"])
            self.extremes.merge(found["extremes"])
            extents += found["extents"]
        for name in {extent[0] for part in self.parts for _, *own in part.kept for extent in own}:
            remove(passes.scratch / name)
        groups = _by_key(extents)
        tasks = [partial(passes.seal, *group) for group in groups.items()]
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        for key, found in zip(groups, journal.run("shuffle", tasks, list(map(_bytes, groups.values()))), strict=True):
            shards[shard_of(key)[0]].append(Shard(**found))
        write_manifest(passes.out, shards, {"source": list(map(str, self.sources)), **asdict(self.options)})

    def review(self) -> None:
        """Warn of what the finished dataset shows."""
        passes = self.passes
        encoder, training = load_encoder(str(passes.out), passes.identity), Dataset(passes.out).map("train", 0)
        self.oddities.report()
        for coder in encoder.coders:
            if isinstance(coder, TextCoder):
                coder.vocabulary.warn_of_twins(coder.column)
        self.extremes.report(float(np.median(training.target)))
        warn_of_leaks(encoder.schema, training, self.row_numbers)
