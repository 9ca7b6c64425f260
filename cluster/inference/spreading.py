"""`predict` and `evaluate` on several workers: cut the source into parts, and join their scores in order."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from secrets import token_hex
from typing import Any

import pyarrow as pa

from cluster.core.options import EvaluateOptions, JobOptions, PredictOptions
from cluster.inference.loading import Workers
from cluster.inference.parts import Scoring, read_result, read_rows, write_work
from cluster.launchers.local import Launcher
from cluster.launchers.plan import ScoringPlan, scoring_folder
from cluster.scoring.table_model import TableModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.stream import SourcePart, cut_into_parts
from data_pipeline.readers.table import FileSplit, Table
from data_pipeline.storage.archives import MODEL_FILE, stored_model_name
from data_pipeline.storage.atomic import make_folder
from data_pipeline.storage.locations import absolute, location, names_in, remove
from data_pipeline.storage.requests import ask_each

LARGEST_SPLIT_BYTES = 64_000_000
SMALLEST_SPLIT_BYTES = 32_000
PARTS_FOR_EACH_WORKER = 4


class SpreadScoring:
    """One pass over a source by a launcher's workers. This process only joins what they write."""

    def __init__(
        self, model: TableModel, sources: Sequence[str], reading: ReadOptions, options: PredictOptions | EvaluateOptions
    ) -> None:
        """It refuses here what the files' first lines show, before any worker starts."""
        self.model = model
        table = Table(list(map(absolute, sources)), reading, Encoder.load(model.run).expected)
        name = stored_model_name(model.run / MODEL_FILE)
        self.scoring = Scoring(location(absolute(model.home)), name, reading, options, table)
        self.whole = SourcePart(table)
        """It has no rows. Its tallies take in those of all parts."""
        list(self.scoring.tables(model, self.whole))

    def tables(self, workers: Workers) -> Iterator[pa.Table]:
        """The scored rows, in order."""
        launcher, count, place = workers
        layout = launcher.layout(JobOptions(device=self.scoring.options.device, workers=count))
        parts = self._cut(launcher, layout.world_size)
        job = token_hex(8)
        folder = scoring_folder(place, job)
        make_folder(folder)
        try:
            plan = ScoringPlan(
                **asdict(layout),
                run=absolute(place),
                job=job,
                wait_seconds=launcher.options.wait_seconds,
                heartbeat_timeout=launcher.options.heartbeat_timeout,
                checksum=write_work(folder, self.scoring, parts),
            )
            log.info(f"scoring {len(parts):,} part(s) with {layout.world_size} {layout.device.upper()} worker(s).")
            launcher.run(plan).raise_for_status()
            has_rows = False
            for table in self._joined(folder, parts):
                has_rows = True
                yield table
        finally:
            remove(folder)
        if not has_rows:
            lacking = "rows" if isinstance(self.scoring.options, PredictOptions) else "rows with a label"
            raise InputError(f"{self.scoring.table.name} has no {lacking}.")
        for tally in self.whole.tallies:
            tally.report()

    def _cut(self, launcher: Launcher, world_size: int) -> list[list[FileSplit]]:
        table = self.scoring.table
        even_bytes = sum(file.source.size for file in table.files) // (PARTS_FOR_EACH_WORKER * world_size)
        split_bytes = min(LARGEST_SPLIT_BYTES, max(SMALLEST_SPLIT_BYTES, even_bytes))
        parts = cut_into_parts(table, split_bytes, launcher.spread)
        if len(parts) < world_size and even_bytes > SMALLEST_SPLIT_BYTES:
            cause = "A compressed file and a row group are each read whole."
            warn(f"{table.name} has {len(parts)} part(s), so some of the {world_size} workers are idle. {cause}")
        return parts

    def _joined(self, folder: Path, parts: list[list[FileSplit]]) -> Iterator[pa.Table]:
        names_in(folder)  # a listing makes NFS look again
        results = ask_each(lambda number: read_result(folder, number), range(len(parts)), folder)
        for file, group in groupby(range(len(parts)), key=lambda number: parts[number][0].file):
            numbers = list(group)
            faults = [results[number] for number in numbers if "findings" not in results[number]]
            if faults and "error" in faults[0]:
                raise InputError(faults[0]["error"])
            if faults:
                warn(f"{file.path} has line breaks within quotes, so one process has to score it.")
                yield from self._scored_here(FileSplit.whole(file))
                continue
            for number in numbers:
                self._merge(results[number]["findings"])
                if results[number]["has_rows"]:
                    yield from read_rows(folder, number)

    def _scored_here(self, split: FileSplit) -> Iterator[pa.Table]:
        part = SourcePart(self.scoring.table, [split])
        yield from self.scoring.tables(self.model, part)
        self._merge([tally.findings() for tally in part.tallies])

    def _merge(self, findings: list[Any]) -> None:
        for tally, found in zip(self.whole.tallies, findings, strict=True):
            tally.merge(found)
