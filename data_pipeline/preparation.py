"""From source files to a dataset folder, in three passes: survey, fit, encode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.dataset import MANIFEST_FILE, SPLITS, Rows, write_manifest
from data_pipeline.encoder import DATE_PARTS, Encoder
from data_pipeline.errors import InputError, listing
from data_pipeline.fitting import SAMPLE_ROWS, EncoderFitter
from data_pipeline.labels import TargetSurvey, encode_target, labelled
from data_pipeline.layout import Expected
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import log
from data_pipeline.randomness import uniform
from data_pipeline.roles import assign_roles
from data_pipeline.schema import Feature, Schema
from data_pipeline.shards import ShardWriter
from data_pipeline.sources import refuse_repeats
from data_pipeline.spellings import DATES, read_values
from data_pipeline.splits import TEST, TRAIN, VALID, RandomSplitter, TimeSplitter, shares
from data_pipeline.storage import new_folder, scratch_in, sync
from data_pipeline.survey import ColumnSurvey, shared_evidence
from data_pipeline.table import Piece, Table, match_name

Splitting = Callable[[Piece, np.ndarray], np.ndarray]
"""The split of each row of the next piece, given the piece and its targets. One serves one pass."""


def prepare(sources: str | Path | Sequence[str | Path], out: str | Path, options: PrepareOptions) -> None:
    """Write the dataset folder `out`, which must be new or empty, from files, folders or globs."""
    job, out = _Preparation([sources] if isinstance(sources, str | Path) else sources, options), Path(out)
    with new_folder(out), scratch_in(out) as scratch:
        draft = job.survey()
        new_splitting = job.plan_split(draft)
        encoder = job.fit(draft, new_splitting(), scratch)
        job.encode(encoder, new_splitting(), scratch)
        # The manifest comes last: a folder that has one is whole.
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            sync(path)
            path.rename(out / path.name)


class _Preparation:
    def __init__(self, sources: Sequence[str | Path], options: PrepareOptions) -> None:
        self.sources, self.options = sources, options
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
        inferred = [name for name in self.roles.features if self.roles.forced.get(name) != "categorical"]
        self.surveys = {name: ColumnSurvey(name, options.missing) for name in [*inferred, self.roles.time] if name}
        self.sizes = np.zeros(3, dtype=np.int64)
        """The rows of each table after `survey`, and of each split after `fit`."""

    def pieces(self, table: Table, activity: str, report: bool = False) -> Iterator[Piece]:
        pieces = table.pieces(self.roles.columns, activity)
        return labelled(pieces, self.roles.target, self.options.missing, self.options, report)

    def survey(self) -> Schema:
        """Count the rows, and decide from all of them what each column holds. The schema has no statistics yet."""
        target = TargetSurvey(self.roles.target, self.options.missing)
        for split, table in self.tables.items():
            for piece in self.pieces(table, "survey", report=True):
                self.sizes[split] += len(piece)
                for survey in self.surveys.values():
                    survey.add(piece)
                if split == TRAIN:
                    target.add(piece)
            if not self.sizes[split]:
                raise InputError(f"{table.name} has no rows with a label.")
        self.evidence = shared_evidence([*self.surveys.values(), target.column])
        features = tuple(feature for name in self.roles.features for feature in self._features(name))
        decided = target.decide(self.main.name, self.options, self.evidence)
        return Schema(features, decided, self.positional, self.options.missing)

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

    def plan_split(self, draft: Schema) -> Callable[[], Splitting]:
        options, parts, rows = self.options, shares(self.options), int(self.sizes[TRAIN])
        if self.roles.time is not None:
            sample = np.concatenate(
                [
                    self._times(piece)[uniform(piece.rows, options.seed, "time") < SAMPLE_ROWS / rows]
                    for piece in self.pieces(self.main, "order")
                ]
            )
            by_time = TimeSplitter(sample, parts)
            return lambda: lambda piece, _: by_time(self._times(piece))
        stratified = options.split == "stratified"
        if stratified and not draft.target.classes:
            raise InputError(f"--split stratified needs classes, but {draft.target.name!r} is a regression target.")

        def new_splitting() -> Splitting:
            splitter = RandomSplitter(draft.target.counts if stratified else [rows], parts, options.seed)
            return lambda _, targets: splitter(targets if stratified else np.zeros(len(targets)))

        return new_splitting

    def _times(self, piece: Piece) -> np.ndarray:
        name = str(self.roles.time)
        survey = self.surveys[name]
        trial = survey.dates if survey.dates.read > survey.numbers.read else survey.numbers
        spelling = trial.convention(self.options, self.evidence)
        times = read_values(piece, name, trial.notation, spelling, self.options.missing, self.options)
        if times.null_count():
            raise InputError(f"{piece.place(times.is_null().arg_true()[0])}: the time in column {name!r} is missing.")
        return times.to_numpy()

    def fit(self, draft: Schema, splitting: Splitting, scratch: Path) -> Encoder:
        parts, rows = shares(self.options), int(self.sizes[TRAIN])
        fitter = EncoderFitter(draft, max(1, round(rows * parts[TRAIN])), self.options, scratch)
        self.sizes[TRAIN] = 0
        for piece in self.pieces(self.main, "fit"):
            targets = encode_target(piece, draft.target, draft.missing, self.options)
            splits = splitting(piece, targets)
            self.sizes += np.bincount(splits, minlength=3)
            if (training := splits == TRAIN).any():
                fitter.add(piece.filter(training), targets[training])
        if (self.sizes[parts > 0] == 0).any() or self.sizes[TRAIN] < 2:
            what = f"distinct values of {self.roles.time!r}" if self.roles.time else f"rows ({rows})"
            raise InputError(f"{self.main.name} has too few {what} to split into training, validation and test rows.")
        return fitter.finish(self.main.name)

    def encode(self, encoder: Encoder, splitting: Splitting, scratch: Path) -> None:
        schema, options = encoder.schema, self.options
        writers = [
            ShardWriter(scratch, name, int(self.sizes[split]), schema, None if split == TEST else options.seed)
            for split, name in enumerate(SPLITS)
        ]
        for own_split, table in self.tables.items():
            for piece in self.pieces(table, "encode"):
                targets = encode_target(piece, schema.target, schema.missing, options)
                rows = Rows(*encoder.encode(piece, options), targets, piece.rows)
                splits = splitting(piece, targets) if table is self.main else np.full(len(piece), own_split)
                for split, writer in enumerate(writers):
                    writer.add(rows.take(np.flatnonzero(splits == split)))
        if any(writer.written != writer.rows for writer in writers):
            raise InputError(f"{self.main.name} changed while it was being read. Prepare it once it is complete.")
        encoder.save(scratch)
        shards = {writer.split: writer.finish() for writer in writers}
        write_manifest(scratch, shards, {"source": list(map(str, self.sources)), **asdict(options)})
