"""A trained model as one NumPy archive of arrays and options, which loads without running pickled code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from data_pipeline.core.errors import InputError, newer_format
from data_pipeline.storage.atomic import replacing

MODEL_FILE = "model.npz"


class Misfit(ValueError):
    """A whole archive does not fit the other files of its run."""


def write_archive(path: Path, version: int, options: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    header: dict[str, Any] = {"version": np.array(version), "options": np.array(json.dumps(options))}
    with replacing(path) as partial:
        np.savez(partial, allow_pickle=False, **arrays, **header)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            yield archive
    except (BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def stored_options(path: Path) -> dict[str, Any]:
    with _opened(path) as archive:
        return json.loads(str(archive["options"]))


def stored_model_name(path: Path) -> str:
    with _opened(path) as archive:
        return json.loads(str(archive["options"]))["model"]


@contextmanager
def read_archive(path: Path, version: int) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The options and the arrays. The block raises `Misfit` if they do not fit what it builds."""
    with _opened(path) as archive:
        arrays = dict(archive)
        found = int(arrays.pop("version"))
        options = json.loads(str(arrays.pop("options")))
    if found > version:
        raise newer_format(path, found, version)
    try:
        yield options, arrays
    except Misfit as error:
        raise InputError(f"{path} belongs to another run: {error}") from None
