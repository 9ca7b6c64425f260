"""What each pass of a preparation does with one part of the source. These are the tasks that a cluster shares out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from math import fsum
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, UnreadableColumn
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.randomness import uniform
from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.labels import TargetSurvey, encode_target, labelled
from data_pipeline.encoding.outliers import Extremes
from data_pipeline.encoding.spellings import NUMBERS, Notation, read_times, read_values
from data_pipeline.encoding.survey import ColumnSurvey
from data_pipeline.preparation.checks.file_styles import Difference, FileStyles
from data_pipeline.preparation.counting import total_partition
from data_pipeline.preparation.fitting import gather_statistics
from data_pipeline.preparation.journal import Advance
from data_pipeline.preparation.kept_batches import fetch, keep
from data_pipeline.preparation.roles import Roles
from data_pipeline.preparation.shards import Scatterer, seal
from data_pipeline.preparation.splits import TRAIN, RandomSplitter, TimeSplitter, shares
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.file_splits import count_lines
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import SourceFile
from data_pipeline.readers.table import Stretch, read_pieces
from data_pipeline.storage.locations import location
from data_pipeline.storage.spills import Extent, SpillWriter


@dataclass(frozen=True)
class Part:
    number: int
    table: int
    """TRAIN for the main source, which is split; otherwise the split that all its rows go to."""
    stretches: Sequence[Stretch]
    row: int = 0
    """The number of its first row in its table."""
    before: Sequence[int] = ()
    """The labelled rows of each stratum that precede it."""
    kept: Sequence[Any] = ()
    """Where the survey has kept its pieces."""

    @property
    def files(self) -> list[SourceFile]:
        return [stretch.file.file for stretch in self.stretches]

    @property
    def bytes(self) -> int:
        return sum(stretch.bytes for stretch in self.stretches)


@dataclass(frozen=True)
class Passes:
    """All that a task needs to know. What a pass finds out is filled in for the next."""

    options: PrepareOptions
    roles: Roles
    out: Path
    scratch: Path
    identity: str
    """Differs between preparations that could differ."""
    several_files: bool
    """Whether the main source has more than one."""
    draft: Schema | None = None
    differences: dict[str, Difference] = field(default_factory=dict)
    """The columns that those files spell in different ways."""
    strata: Sequence[int] = ()
    """The labelled rows of the main source: of each class for a stratified split, and otherwise of all."""
    time_reading: tuple[Notation, str | None] | None = None
    weight_spelling: str | None = None
    by_time: TimeSplitter | None = None

    def _pieces(self, part: Part, advance: Advance) -> Iterator[RecordBatch]:
        for piece in fetch(part.kept, part.files, self.scratch, part.row):
            yield piece
            advance(part.bytes // len(part.kept))

    def _split(self, part: Part, advance: Advance) -> Iterator[tuple[RecordBatch, np.ndarray, np.ndarray]]:
        """Pieces, with each row's target and split."""
        assert self.draft is not None
        options, draft = self.options, self.draft
        at_random = RandomSplitter(self.strata, shares(options), options.seed, part.before, options.fold)
        for piece in self._pieces(part, advance):
            targets = encode_target(piece, draft.target, draft.missing, options)
            if part.table != TRAIN:
                splits = np.full(len(piece), part.table)
            elif self.by_time:
                splits = self.by_time(self._times(piece))
            else:
                splits = at_random(targets if options.split == "stratified" else np.zeros(len(piece)))
            yield piece, targets, splits

    def _times(self, piece: RecordBatch) -> np.ndarray:
        assert self.roles.time is not None and self.time_reading is not None
        return read_times(piece, self.roles.time, *self.time_reading, self.options)

    def _weights(self, piece: RecordBatch) -> np.ndarray:
        """As `Rows` holds them."""
        if (name := self.roles.weight) is None:
            return np.empty((len(piece), 0), dtype=np.float32)
        weights = read_values(piece, name, NUMBERS, self.weight_spelling, self.options.missing, self.options)
        if (unusable := ((weights < 0) | (weights > 1e30)).fill_null(True)).any():
            raise InputError(f"{piece.cell(name, unusable)}, but a weight is a number from 0 to 1e30.")
        return piece.by_row(name, weights.to_numpy()).astype(np.float32)[:, None]

    def new_surveys(self) -> tuple[dict[str, ColumnSurvey], TargetSurvey]:
        roles, missing = self.roles, self.options.missing
        inferred = [name for name in roles.features if roles.forced.get(name) != "categorical"]
        columns = {name: ColumnSurvey(name, missing) for name in [*inferred, roles.time, roles.weight] if name}
        return columns, TargetSurvey(roles.target, missing)

    def scan(self, file: SourceFile, start: int, stop: int, advance: Advance) -> int:
        return count_lines(file, start, stop)

    def new_styles(self) -> dict[str, FileStyles]:
        names = [*self.roles.features, self.roles.target] if self.several_files else []
        return {name: FileStyles(name) for name in names}

    def _read(self, part: Part, advance: Advance, oddities: CellWarnings) -> Iterator[RecordBatch]:
        try:
            yield from read_pieces(part.stretches, self.roles.columns, 0, advance, oddities)
        except UnreadableColumn as error:
            raise InputError(f"{error} Or leave it out with --ignore.") from None

    def survey(self, part: Part, advance: Advance) -> dict[str, Any]:
        (columns, target), styles, oddities = self.new_surveys(), self.new_styles(), CellWarnings()
        left_out, rows, kept = Counter[str](), 0, []
        pieces = labelled(
            self._read(part, advance, oddities), self.roles.target, self.options.missing, self.options, left_out
        )
        writer = SpillWriter(self.scratch, f"pieces-{part.number}")
        for piece in map(RecordBatch.condensed, pieces):
            rows += len(piece)
            kept.append(keep(piece, part.files, writer))
            for survey in columns.values():
                survey.add(piece)
            if part.table == TRAIN:
                target.add(piece)
                for style in styles.values():
                    style.add(piece)
        return {
            "rows": rows,
            "left_out": left_out,
            "columns": {name: survey.findings() for name, survey in columns.items()},
            "styles": {name: style.findings() for name, style in styles.items()},
            "target": target.findings(),
            "oddities": oddities.findings(),
            "kept": kept,
        }

    def order(self, part: Part, share: float, advance: Advance) -> list[float]:
        """A sample of the times."""
        pieces, seed = self._pieces(part, advance), self.options.seed
        return [time for x in pieces for time in self._times(x)[uniform(x.rows, seed, "time") < share].tolist()]

    def fit(self, part: Part, share: float, advance: Advance) -> dict[str, Any]:
        assert self.draft is not None
        sizes, weights = np.zeros(3, dtype=np.int64), []

        def training() -> Iterator[tuple[RecordBatch, np.ndarray, np.ndarray, np.ndarray]]:
            for piece, targets, splits in self._split(part, advance):
                sampled = uniform(sum(part.before) + sizes.sum() + np.arange(len(piece)), self.options.seed, "sample")
                sizes[:] += np.bincount(splits, minlength=3)
                if (kept := splits == TRAIN).any():
                    weights.append(float(self._weights(piece)[kept].prod(axis=1).sum(dtype=np.float64)))
                    yield piece, targets, kept, kept & (sampled < share)

        found = gather_statistics(
            training(), self.draft, self.differences, self.options, self.scratch, f"fit-{part.number}"
        )
        return found | {"sizes": sizes.tolist(), "weight": fsum(weights)}

    def total(self, number: int, partitions: Sequence[Sequence[Extent]], least: int, advance: Advance) -> list[Extent]:
        writer = SpillWriter(self.scratch, f"total-{number}", "lz4")
        totals = (total_partition(self.scratch, extents, least) for extents in partitions)
        writer.write((0, frame.to_arrow(compat_level=pl.CompatLevel.oldest())) for frame in totals)
        return [extent for _, extent in writer.extents]

    def encode(self, part: Part, sizes: Sequence[int], before: Sequence[int], advance: Advance) -> dict[str, Any]:
        """sizes: the rows of each split. before: how many of those precede the part."""
        encoder, writer = load_encoder(str(self.out), self.identity), SpillWriter(self.scratch, f"rows-{part.number}")
        oddities, extremes = CellWarnings(), Extremes(self.roles.target)
        scatterer = Scatterer(writer, sizes, before, encoder.schema, self.options.seed)
        for piece, targets, splits in self._split(part, advance):
            rows = Rows(*encoder.encode(piece, self.options, oddities), targets, piece.rows, self._weights(piece))
            scatterer.add(splits, rows)
            if not encoder.schema.target.classes:
                extremes.add(piece, targets)
        scatterer.spill()
        return {"extents": writer.extents, "oddities": oddities.findings(), "extremes": extremes.findings()}

    def seal(self, key: int, extents: Sequence[Extent], advance: Advance) -> dict[str, Any]:
        return asdict(seal(self.scratch, extents, key, self.out))


@lru_cache(maxsize=1)
def load_encoder(folder: str, identity: str) -> Encoder:
    """Once for each process, however many parts it gets."""
    return Encoder.load(location(folder))
