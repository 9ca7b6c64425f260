"""A saved network that predicts without torch, which takes longer to import than a short prediction takes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import Misfit, stored_options
from data_pipeline.storage.table_files import STORED_TABLE
from t2g.backends.support import fused_fallback_reason
from t2g.crosses import Cross, code_starts, keys_of_cells, with_crossed_features
from t2g.model_file import ModelFile, read_model_file
from t2g.nn.rules import number_ranges
from t2g.tasks import with_loss


def load_stored_network(path: Path, schema: Schema, threads: int) -> "StoredNetwork | None":
    """None if the kernels cannot take the model, or if its table lies in files of its own."""
    header = stored_options(path)
    if header["model"] != "table2graph" or STORED_TABLE in header:
        return None
    with read_model_file(path) as model:
        node_schema = with_crossed_features(schema, [cross for cross in model.crosses if cross.has_node])
        if fused_fallback_reason(model.options, node_schema, "cpu"):
            return None
        return StoredNetwork(model, schema, threads)


class StoredNetwork:
    """`Network.forward`, in NumPy and the fused kernels."""

    def __init__(self, model: ModelFile, schema: Schema, threads: int) -> None:
        from t2g.backends.fused.prediction import FusedNetwork  # which needs Numba
        from t2g.backends.fused.threads import KernelThreads

        self.model = model
        self.schema = with_loss(schema, model.options)
        self.ranges = number_ranges(schema)
        self.with_nodes = [cross for cross in model.crosses if cross.has_node]
        node_schema = with_crossed_features(self.schema, self.with_nodes)
        try:
            self.fused = FusedNetwork(node_schema, model.options, model.arrays, code_starts(schema, self.with_nodes))
            _ = self.fused.final_weights  # so that weights which do not fit are found while the file is read
        except (KeyError, ValueError) as error:
            raise Misfit(error) from None
        self.threads = KernelThreads(threads)

    def __call__(self, codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        options = self.model.options
        arrays = self.model.arrays
        features = len(self.schema.features)
        bounded = numbers if options.extrapolate else numbers.clip(*self.ranges)
        crossed = self._cross_codes(self.model.crosses if options.blend else self.with_nodes, codes, numbers)
        node_codes = np.hstack([codes[:, :features], crossed[:, : len(self.with_nodes)], codes[:, features:]])
        outputs = self.fused.outputs(node_codes, bounded, self.threads)
        if options.blend:
            additive = self._additive(np.hstack([codes[:, :features], crossed]), bounded)
            outputs += arrays["additive.share"] * (additive - outputs)
        if self.model.shrinkage:
            outputs = self.model.shrinkage.trust * outputs + self.model.shrinkage.offsets
        if not options.extrapolate and self.schema.target.task == "regression":
            return outputs.clip(*arrays["bounds.of_outputs"])
        return outputs

    def _cross_codes(self, crosses: Sequence[Cross], codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        crossed = np.empty((len(codes), len(crosses)), codes.dtype)
        for place, cross in enumerate(crosses):
            crossed[:, place] = cross.codes_of(keys_of_cells(self.schema, cross.views, codes, numbers))
        return crossed

    def _additive(self, codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """As `AdditiveBlend`. codes: of the features and of all crosses."""
        arrays = self.model.arrays
        starts = code_starts(self.schema, self.model.crosses)[:-1]
        outputs = arrays["additive.effects"][starts + codes].sum(axis=1, dtype=np.float64)
        return outputs + arrays["additive.intercept"] + numbers.astype(np.float64) @ arrays["additive.slopes"]
