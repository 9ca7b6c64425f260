"""`t2g predict`: stream a table through a run's encoder and best model, into a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from cluster.core.options import PredictOptions, refuse_item_options
from cluster.inference.scoring import batch_rows, load_best, outputs_for, prediction_columns, prediction_names
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.stream import encode_source
from data_pipeline.readers.writing import write_tables
from t2g.items.network import ItemNetwork


def predict(run: Path, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
    """Writes one row for each input row, in order, and returns their number."""
    if isinstance(network := load_best(run, options), ItemNetwork):
        from cluster.families.items import prediction as items  # which takes seconds to load torchmetrics

        return items.predict(run, network, sources, out, reading, options)
    refuse_item_options(options, "top", "history")
    encoder, schema, keep = Encoder.load(run), network.schema, list(dict.fromkeys(options.keep))
    if taken := set(keep).intersection(prediction_names(schema.target)):
        raise InputError(f"--keep {min(taken)!r} is also the name of an output column. Rename it in the source.")
    batches = encode_source(encoder, sources, reading, "predict", keep=keep)

    def tables() -> Iterator[pa.Table]:
        empty = 0
        for piece, codes, numbers, _ in batches:
            empty += piece.blank().sum()
            kept = {name: piece.row_text(name).to_arrow().cast(pa.string()) for name in keep}
            for start in range(0, len(piece), step := batch_rows(schema)):
                rows = slice(start, start + step)
                columns = prediction_columns(outputs_for(network, codes[rows], numbers[rows]), schema.target)
                yield pa.table({name: column[rows] for name, column in kept.items()} | columns)
        if empty:
            log.warning(f"{empty:,} row(s) are empty. Each has a prediction too, so that rows stay in step.")

    return write_tables(out, tables())
