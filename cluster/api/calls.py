"""One call of the Python interface: its arguments, data frames and fitted models as options, and its result."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, TypeVar

from cluster.api.results import CommandResult, Run
from cluster.api.signatures import SIGNATURES, configured, option_names
from cluster.config import build, split_commas
from cluster.options import TrainOptions
from cluster.run_folder import METRICS_FILE, NO_DATASET, RUN_FILE, RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import SWEEP_FILE
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import PrepareOptions, as_tuple, field_name
from data_pipeline.progress import InputWarning, collected_warnings, notes_unless_logged, warn
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import FRAMES, copy_file, make_folder, new_folder, refuse_used
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.locations import absolute, location, names_in, remove
from t2g.own_models import model_name, naming

Values = dict[str, Any]
Place = str | PathLike[str]
"""A path or an s3:// URL."""
RunFolder = Place | Run
Source = Any
"""A place, a glob, a pandas, Polars or PyArrow data frame, or a list of those."""
Kind = TypeVar("Kind", bound=CommandResult)

SOURCE_OPTIONS = ("source", "valid", "test", "negatives", "on", "names")
"""The options that take a data frame."""


def is_frame(value: Any) -> bool:
    """Whether the value is a table of pandas, Polars or PyArrow."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def save_frame(frame: Any, scratch: Path) -> tuple[Path, list[str]]:
    """A file that is named after its content, and the columns of a categorical type, which Parquet may forget."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from data_pipeline.encoding.frames import as_table

    table = as_table(frame)
    unnamed = scratch / "frame.parquet"
    pq.write_table(table, unnamed)
    categorical = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    return unnamed.replace(scratch / f"{checksum(unnamed)[:16]}.parquet"), categorical


def read_frame(path: Path, like: Any) -> Any:
    """A Parquet file as a frame of the same library as `like`. That is Polars, if `like` is no frame."""
    import polars as pl
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    if hasattr(like, "iloc"):
        return table.to_pandas()
    return table if type(like).__module__.startswith("pyarrow") else pl.DataFrame(table)


def save_fitted(model: Any, out: Path, target: str | None = None) -> RunRecord:
    """Write a fitted model as a run. target: its column in labelled files, whose name an estimator was not told."""
    from t2g.explain.reference import write_reference
    from t2g.model_file import save_network

    if not hasattr(model, "network_") and not hasattr(model, "write_description"):
        raise InputError(f"this {type(model).__name__} is not a fitted estimator or module of Table2Graph.")
    with new_folder(out):
        if hasattr(model, "network_"):
            network = model.network_
            model.named_encoder(target).save(out)
            record = RunRecord(dataset=NO_DATASET, valid=getattr(model, "validation_scores_", None))
        else:
            network = model.average
            model.write_description(out)
            record = RunRecord(dataset=NO_DATASET, step=model.step)
        if dataset := getattr(model, "dataset", None):
            write_reference(out, dataset)
            (out / METRICS_FILE).write_text("step\n")  # its own Trainer has logged those
            found = {"fingerprint": dataset.fingerprint, "split": dataset.split}
            record = replace(record, dataset=absolute(dataset.folder), **found)
        save_network(out / MODEL_FILE, network)
        Configuration([], PrepareOptions(), network.options, TrainOptions()).save(out)
        record.state = "finished"
        record.save(out)
    return record


def out_of(values: Values) -> Path:
    if not values.get("out") or not isinstance(values["out"], str):
        raise InputError("name one place to write to, with --out.")
    return location(values["out"])


def sources_of(values: Values) -> list[str]:
    if not values.get("source"):
        raise InputError("name a source: a file, a folder or a glob.")
    return list(as_tuple(values["source"]))


class Call:
    """A function's arguments as `values`: text or lists of text, under the names of the options' fields."""

    def __init__(self, command: str, scratch: Path, warnings: list[InputWarning]) -> None:
        self.command = command
        self.scratch = scratch
        self.warnings = warnings
        self.values: Values = {}
        self.frames: list[Path] = []
        """The files that stand for data frames."""
        self.categorical: list[str] = []
        """The columns to which those frames give a categorical type."""

    def take(self, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        """Take the function's named arguments and its keywords. Both win over `config`, and None is the default."""
        known = option_names(self.command)
        keywords = {field_name(name): value for name, value in keywords.items()}
        config = keywords.pop("config", None)
        for name in keywords.keys() - known:
            raise InputError(f"{self.command} has no option {name!r}. {suggestion(name, sorted(known))}")
        if config is not None:
            trains = "preparing" in SIGNATURES[self.command]
            own = known | ({"source", "out"} if trains else arguments.keys() & {"out"})
            self.values = {name: value for name, value in configured(str(config)).items() if name in own}
        for name, value in {**arguments, **keywords}.items():
            if value is not None:
                self.values[name] = self._as_text(name, value)
        if "run" in arguments and not isinstance(self.values.get("run"), str):
            raise InputError(f"{self.command} takes one run: its folder, or the result of train.")

    def _as_text(self, name: str, value: Any) -> str | list[str]:
        if isinstance(value, Mapping) and not (name in SOURCE_OPTIONS or isinstance(value, Run)):
            return [f"{key}={_joined(item, '..' if name == 'range' else ',')}" for key, item in value.items()]
        if isinstance(value, Iterable) and not (isinstance(value, str | Mapping) or _is_table(value)):
            return [self._item_as_text(name, item) for item in value]
        return self._item_as_text(name, value)

    def _item_as_text(self, name: str, value: Any) -> str:
        if isinstance(value, Run):
            return value.run
        is_fitted_model = hasattr(value, "get_params") or hasattr(value, "training_step")
        if name in ("run", "runs") and is_fitted_model:
            # The report of `explain` has to outlast the call.
            folder = Path(mkdtemp(prefix="t2g-", dir=None if self.command == "explain" else self.scratch))
            save_fitted(value, folder)
            return str(folder)
        if name in SOURCE_OPTIONS and is_frame(value):
            file, categorical = save_frame(value, self.scratch)
            self.frames.append(file)
            self.categorical += categorical if name == "source" else []
            return str(file)
        if _is_table(value) or (name in SOURCE_OPTIONS and not isinstance(value, str | PathLike)):
            takes = "paths or data frames" if name in SOURCE_OPTIONS else "no table"
            raise InputError(f"{name} takes {takes}, and was given a {type(value).__name__}.")
        if isinstance(value, bool) and name == "header":
            return "yes" if value else "no"
        return _joined(value, ":")

    def listed(self, name: str) -> list[str]:
        """An argument that takes one value or several."""
        return list(as_tuple(self.values.get(name)))

    def items(self, name: str) -> list[str]:
        """An option that takes A,B or a list."""
        value = self.values.get(name, [])
        return split_commas(value) if isinstance(value, str) else value

    def result(self, kind: type[Kind], facts: Mapping[str, Any] | None) -> Kind:
        return kind() if facts is None else kind({**facts, "warnings": self.warnings})

    @contextmanager
    def frames_kept_in(self, out: Path) -> Iterator[None]:
        """Keep the data frames in `out`, since a run or a sweep reads its source again, perhaps on other nodes."""
        if not self.frames:
            yield
            return
        was_begun = _is_begun(out)
        if not was_begun:
            refuse_used(out)
        self._state_categorical()
        files = self._without_ignored() if self.values.get("ignore") else self.frames
        kept = [out / FRAMES / file.name for file in files]
        new_folders = [folder for folder in (out / FRAMES, out) if not folder.exists()]
        new_files = {copy: file for copy, file in zip(kept, files, strict=True) if not copy.exists()}
        make_folder(out / FRAMES)
        for copy, file in new_files.items():
            copy_file(file, copy)
        replaced = dict(zip(map(str, self.frames), map(str, kept), strict=True))
        for name in self.values.keys() & set(SOURCE_OPTIONS):
            self.values[name] = [replaced.get(item, item) for item in self.listed(name)]
        self.frames = kept
        try:
            yield
        finally:
            if was_begun or not _is_begun(out):  # the call was refused, or it resumed on frames that were there
                for file in new_files:
                    remove(file)
                with suppress(OSError):
                    for folder in new_folders:
                        folder.rmdir()

    def _state_categorical(self) -> None:
        """Add the frames' categorical columns to the options, unless an option gives them a kind."""
        kinds = ("categorical", "numeric", "list", "text", "date")
        patterns = [pattern for kind in kinds for pattern in self.items(kind)]
        typed = [
            name
            for name in dict.fromkeys(self.categorical)
            if not any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
        ]
        if typed:
            self.values["categorical"] = self.items("categorical") + typed

    def _without_ignored(self) -> list[Path]:
        import pyarrow.parquet as pq

        from data_pipeline.preparation.roles import without_ignored

        tables = without_ignored(list(map(pq.read_table, self.frames)), build(PrepareOptions, self.values))
        return [save_frame(table, self.scratch)[0] for table in tables]


def _is_table(value: Any) -> bool:
    return hasattr(value, "collect_schema") or is_frame(value) or getattr(value, "ndim", 0) > 1


def _is_begun(folder: Path) -> bool:
    return not {RUN_FILE, SWEEP_FILE}.isdisjoint(names_in(folder))


def _joined(value: Any, separator: str) -> str:
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    items = value if is_several else [value]
    return separator.join(model_name(item) if isinstance(item, type) else str(item) for item in items)


@contextmanager
def calling(command: str, keywords: Mapping[str, Any], **arguments: Any) -> Iterator[Call]:
    """Yield the `Call` of a command. Within the block, the classes that the caller names as models may be imported."""
    with notes_unless_logged(), collected_warnings() as warnings, TemporaryDirectory(prefix="t2g-") as scratch:
        call = Call(command, Path(scratch), warnings)
        call.take(arguments, keywords)
        models = call.items("model")
        for text in call.listed("grid"):
            option, _, listed = text.partition("=")
            if field_name(option) == "model":
                models = models + [name.strip() for name in split_commas(listed)]
        try:
            with naming(models):
                _warn_of_other_models(models, [*call.listed("run"), *call.listed("runs")])
                yield call
        except InputError as error:
            message = str(error)
            for file in call.frames:
                message = message.replace(str(file.absolute()), "the data frame").replace(str(file), "the data frame")
            if message == str(error):
                raise
            raise InputError(message) from None


def _warn_of_other_models(named: list[str], runs: list[str]) -> None:
    """Warn of a `--model` that is not a run's own. For a command that opens a run, the flag only allows an import."""
    if runs and named:
        stored = {Configuration.load(location(run)).model.model for run in runs}
        for name in sorted(set(named) - stored):
            warn(f"--model {name} has no effect, since a run keeps its own model: {', '.join(sorted(stored))}.")
