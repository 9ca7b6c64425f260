"""The contents of a network's model.npz. This module does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.core.errors import InputError
from data_pipeline.storage.archives import read_archive, write_archive
from data_pipeline.storage.table_files import STORED_TABLE
from t2g.crosses import Cross, crosses_as_arrays, take_crosses
from t2g.migrations import network_options
from t2g.options import MODELS, ModelOptions
from t2g.own_models import is_own_model
from t2g.tasks import Shrinkage

VERSION = 3
"""Version 2 adds crosses, the additive blend, bounds, piecewise-linear embeddings, and a table in files of its own.
Version 3 adds shrinkage.
"""
CROSSES = "crossed_nodes"
SHRINKAGE = "shrinkage"


class ModelFile(NamedTuple):
    options: ModelOptions
    crosses: tuple[Cross, ...]
    arrays: dict[str, np.ndarray]
    stored_table: dict[str, Any] | None
    """The record of a sharded table's files, in or under this file's folder. `arrays` then lacks the table."""
    shrinkage: Shrinkage | None


def write_model_file(path: Path, model: ModelFile) -> None:
    records, cells = crosses_as_arrays(model.crosses)
    header = asdict(model.options) | {CROSSES: records, SHRINKAGE: model.shrinkage}
    if model.stored_table:
        header[STORED_TABLE] = model.stored_table
    write_archive(path, VERSION, header, model.arrays | cells)


@contextmanager
def read_model_file(path: Path) -> Iterator[ModelFile]:
    """If the contents do not fit what the block builds from them, the file counts as damaged."""
    with read_archive(path, VERSION) as (options, arrays):
        if options["model"] not in MODELS and not is_own_model(options["model"]):
            raise InputError(f"{path} holds a {options['model']} model, which is not a network. Use cluster.load.")
        crosses = take_crosses(options.pop(CROSSES, []), arrays)
        stored_table = options.pop(STORED_TABLE, None)
        shrinkage = options.pop(SHRINKAGE, None)
        model_options = ModelOptions(**network_options(options))
        yield ModelFile(model_options, crosses, arrays, stored_table, shrinkage and Shrinkage(*shrinkage))
