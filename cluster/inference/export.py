"""`t2g export`: a run's best model as ONNX, with its encoder as JSON and a script that scores raw rows."""

import json
import logging
import shutil
import warnings
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from cluster.core.options import DeviceOptions
from cluster.inference.scoring import Trained, load_best
from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import LIMIT, MISSING_NUMBERS, MISSING_TEXT
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.storage.atomic import copy_all_or_none, new_folder
from fhim.dataset.scoring import Scorer
from t2g.items.network import ItemNetwork
from t2g.nn.network import Network
from t2g.tasks import predictions

VERSION = 2
"""Version 2 adds `constant`, `empty_is_value` and `flags` to each feature."""
LARGEST_INSIDE = 1.5e9
"""An ONNX file ends at 2 GB. Larger weights go into a file beside it."""


class Exported(nn.Module):
    """All rows as one tile, in float32."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.adjacency = network.graph()
        self.network = network.float()

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        network, embedding = self.network, self.network.embedding
        vectors = embedding.look_up(embedding.table_rows(codes).T[None], torch.float32)
        graphs = None if self.adjacency is None else self.adjacency[None]
        return predictions(network.tile_outputs(vectors, numbers.T[None], graphs)[0], network.schema.target)


class ExportedGroups(nn.Module):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer, self.numeric = scorer, torch.tensor(scorer.schema.numeric, dtype=torch.int64)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return predictions(self.scorer(codes, numbers[:, self.numeric]), self.scorer.schema.target)


def _write_onnx(network: Trained, path: Path) -> None:
    shape = 3, len(network.schema.features)
    example = torch.zeros(shape, dtype=torch.int32), torch.zeros(shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            (Exported(network) if isinstance(network, Network) else ExportedGroups(network)).eval(),
            example,
            input_names=["codes", "numbers"],
            output_names=["prediction"],
            dynamic_shapes=[{0: (rows := torch.export.Dim("rows"))}, {0: rows}],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=sum(each.nbytes for each in network.state_dict().values()) > LARGEST_INSIDE)


def _encoder_facts(encoder: Encoder) -> dict[str, Any]:
    schema, features = encoder.schema, encoder.describe_features()
    missing = {"missing_text": [*MISSING_TEXT, *schema.missing]}
    missing["missing_numbers"] = [*MISSING_NUMBERS, *map(str.lower, schema.missing)]
    target = {"name": schema.target.name, "task": schema.target.task, "classes": schema.target.classes}
    header = {"format": "table2graph export", "version": VERSION, "target": target, "positional": schema.positional}
    return header | missing | {"clip": LIMIT, "features": features}


def export(run: Path, out: Path) -> dict[str, Any]:
    network, encoder = load_best(run, DeviceOptions(device="cpu")), Encoder.load(run)
    if isinstance(network, ItemNetwork):
        raise InputError("an item model has no ONNX form. Write its recommendations with 't2g predict --top'.")
    with new_folder(out), TemporaryDirectory(prefix="t2g-") as name:
        staged = Path(name)
        _write_onnx(network, staged / "model.onnx")
        shutil.copyfile(str(files("cluster.scoring") / "score.py"), staged / "score.py")
        (staged / "encoder.json").write_text(json.dumps(_encoder_facts(encoder)))
        # The encoder goes last, so a folder that has it is whole.
        names = sorted((path.name for path in staged.iterdir()), key="encoder.json".__eq__)
        copy_all_or_none([staged / each for each in names], out)
    return {"out": str(out), "files": sorted(names)}
