"""The files of an export: the model as ONNX with and without its encoder, that as JSON, and a script for raw rows."""

import logging
import shutil
import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from t2g.tasks import task_of

LARGEST_INLINE_BYTES = 1.5e9
"""An ONNX file ends at 2 GB. Larger weights go into a file beside it, which a vocabulary cannot."""
BYTES_OF_A_KEY = 24
"""A key's size in an ONNX table, besides its text: its code, their tags, and the spelling 117.0 of a whole number."""


class OnnxInputs(nn.Module):
    """Adapts a model to model.onnx, whose inputs are both (rows, entries) and whose output is the prediction."""

    def __init__(self, scorer: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.scorer = scorer
        self.task = task_of(schema.target)
        self.numeric = torch.tensor(schema.numeric, dtype=torch.int64)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.task.predictions(self.scorer(codes, numbers[:, self.numeric]))


def write_export(run: Path, module: nn.Module, folder: Path, facts: dict[str, Any]) -> None:
    """facts: what the description and the metadata hold besides the encoder."""
    from cluster.scoring.onnx_pipeline import write_encoder
    from data_pipeline.encoding.encoder import Encoder

    encoder = Encoder.load(run)
    values = encoder.vocabulary["value"]
    vocabulary_bytes = int(values.str.len_bytes().cast(int).sum()) + BYTES_OF_A_KEY * len(values)
    if vocabulary_bytes > LARGEST_INLINE_BYTES:
        raise InputError(
            f"the vocabularies of {run} take {vocabulary_bytes / 1e9:.1f} GB, and an ONNX file has room for "
            f"{LARGEST_INLINE_BYTES / 1e9:g}. Train with a lower --max-vocabulary."
        )

    entries = len(encoder.schema.feature_of)
    example = (torch.zeros((3, entries), dtype=torch.int32), torch.zeros((3, entries)))
    rows = torch.export.Dim("rows")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            example,
            input_names=["codes", "numbers"],
            output_names=["prediction"],
            dynamic_shapes=[{0: rows}, {0: rows}],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    weight_bytes = sum(weights.nbytes for weights in module.state_dict().values())
    program.save(folder / "model.onnx", external_data=weight_bytes + vocabulary_bytes > LARGEST_INLINE_BYTES)
    shutil.copyfile(str(files(__package__) / "score.py"), folder / "score.py")
    write_encoder(encoder, folder, facts)
