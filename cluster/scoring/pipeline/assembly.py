"""Put the encoder in front of an exported model.onnx."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, compose, helper

from cluster.scoring.pipeline.features import ENCODERS, Facts
from cluster.scoring.pipeline.graph import ML_DOMAIN, ML_OPSET, Graph, Value
from data_pipeline.core.warning import warn
from data_pipeline.dataset.schema import Schema


def write_pipeline(model_file: Path, schema: Schema, encoder: Facts, path: Path) -> None:
    """encoder: the content of encoder.json. Weights that lie in a file beside the model's are shared with it."""
    model = onnx.load(model_file, load_external_data=False)
    graph = Graph(schema.columns)
    compose.add_prefix(model, f"{graph.prefix}model/", inplace=True)
    codes, numbers = (each.name for each in model.graph.input)
    (prediction,) = model.graph.output

    _encode(graph, schema, encoder, codes, numbers)
    output = graph.unused_name("prediction")
    nodes = [*graph.nodes, *model.graph.node, helper.make_node("Identity", [prediction.name], [output])]
    constants = [*graph.constants, *model.graph.initializer]
    outputs = [helper.make_value_info(output, prediction.type)]

    pipeline = helper.make_model(
        helper.make_graph(nodes, "pipeline", list(graph.inputs.values()), outputs, constants),
        ir_version=model.ir_version,
        opset_imports=[*model.opset_import, helper.make_opsetid(ML_DOMAIN, ML_OPSET)],
        functions=model.functions,
        producer_name="table2graph",
    )
    meanings = {name: each.doc_string for name, each in graph.inputs.items()}
    helper.set_model_props(pipeline, {"inputs": json.dumps(meanings), "target": json.dumps(encoder["target"])})
    onnx.save(pipeline, path)


def _encode(graph: Graph, schema: Schema, encoder: Facts, codes_name: str, numbers_name: str) -> None:
    """Add the nodes that make the model's two inputs, both (rows, entries)."""
    feature_of = schema.feature_of
    codes = []
    numbers = []
    for position, feature in enumerate(encoder["features"]):
        number = None
        if feature["form"] in ENCODERS:
            entries, number = ENCODERS[feature["form"]](graph, feature, encoder)
        else:
            entries = _encoded_by_caller(graph, feature, int((feature_of == position).sum()))
        codes.append(entries)
        numbers.append((entries * 0).cast(TensorProto.DOUBLE) if number is None else number.as_column())

    # Each feature's entries are side by side here, while the model has the values of all lists at the end.
    order = np.argsort(np.argsort(feature_of, kind="stable"))
    graph.apply("Concat", *codes, axis=1).cast(TensorProto.INT32).apply("Gather", order, axis=1, output=codes_name)
    graph.apply("Concat", *numbers, axis=1).cast(TensorProto.FLOAT).apply("Gather", order, axis=1, output=numbers_name)


def _encoded_by_caller(graph: Graph, feature: Facts, entries: int) -> Value:
    name = graph.unused_name(f"{feature['name']}:codes")
    warn(
        f"column {feature['column']!r} is of a kind that ONNX cannot encode. "
        f"So pipeline.onnx takes {name!r} instead: its {entries} code(s), as score.py computes them.",
        feature["column"],
    )
    return graph.input(name, TensorProto.INT64, "that column's codes, as score.py computes them", entries)
