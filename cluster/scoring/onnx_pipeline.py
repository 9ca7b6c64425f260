"""The encoder of an export: as nodes in front of the model in pipeline.onnx, and as a description in encoder.json."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from data_pipeline.dataset.schema import LIMIT, MISSING_NUMBERS, MISSING_TEXT, Feature
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.kind_registry import kind_of
from data_pipeline.encoding.onnx_graph import DOUBLE, FLOAT, INT32, INT64, ML_DOMAIN, OnnxFeature, OnnxGraph
from data_pipeline.encoding.onnx_numbers import encode_numbers
from data_pipeline.encoding.values.notations import AFTER_DATE, DATE_REWRITES, DATE_SHAPES
from data_pipeline.progress import warn

VERSION = 7
"""The format of encoder.json. Version 2 adds `constant`, `empty_is_value` and `flags` to each feature.
Version 3 adds lists, text, vectors, and each feature's `unit`, `notation` and `zone`. Version 4 adds whole lists.
Version 5 adds `is_local`, `is_trend` and `printed_missing`, the spellings of dates, and the classes that are named.
Version 6 adds `inputs`: for each column, the names of its inputs in pipeline.onnx.
Version 7 adds `outputs` and `thresholds`, exposures, offsets and sequences.
"""
ML_OPSET = 2


def write_encoder(encoder: Encoder, folder: Path, facts: dict[str, Any]) -> None:
    """Write pipeline.onnx and encoder.json beside model.onnx. Weights that lie in a further file are shared."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    graph = OnnxGraph(encoder.schema)
    compose.add_prefix(model, f"{graph.prefix}model/", inplace=True)
    codes, numbers = (each.name for each in model.graph.input)
    _encode(graph, encoder, codes, numbers)

    description = _describe_encoder(encoder, graph) | facts
    (folder / "encoder.json").write_text(json.dumps(description))
    pipeline = _joined(graph, model)
    meanings = {name: each.meaning for name, each in graph.inputs.items()}
    metadata = {"inputs": meanings, "target": description["target"], **facts}
    helper.set_model_props(pipeline, {name: json.dumps(value) for name, value in metadata.items()})
    onnx.save(pipeline, folder / "pipeline.onnx")


def _encode(graph: OnnxGraph, encoder: Encoder, codes_name: str, numbers_name: str) -> None:
    """Add the nodes that make the model's two inputs, both (rows, entries)."""
    coders = encoder.coders
    kinds = [kind_of(coder.feature) for coder in coders]
    features = [
        kind.to_onnx(graph, coder) if kind.has_onnx_form else _encoded_by_caller(graph, coder.feature)
        for kind, coder in zip(kinds, coders, strict=True)
    ]
    numeric = [i for i, feature in enumerate(features) if feature.are_numbers]
    codes = [feature.values for feature in features if not feature.are_numbers]
    numbers = codes[0].cast(DOUBLE) if codes else None
    if numeric:
        own_codes, numbers = encode_numbers([features[i].values for i in numeric], [coders[i] for i in numeric])
        codes.append(own_codes)
    assert numbers

    # Here each feature's entries are side by side, and numbers come last. The model has the lists' values last.
    feature_of = encoder.schema.feature_of
    order = np.argsort(np.lexsort([feature_of, np.isin(feature_of, numeric)]))
    graph.apply("Concat", *codes, axis=1).cast(INT32).apply("Gather", order, axis=1, output=codes_name)
    after_a_zero = [numeric.index(i) + 1 if i in numeric else 0 for i in feature_of]
    numbers.apply("Pad", [0, 1, 0, 0]).cast(FLOAT).apply("Gather", after_a_zero, axis=1, output=numbers_name)


def _encoded_by_caller(graph: OnnxGraph, feature: Feature) -> OnnxFeature:
    name = graph.unused_name(f"{feature.name}:codes")
    entries = 1 + feature.length
    warn(
        f"column {feature.column!r} is of a kind that ONNX cannot encode. "
        f"So pipeline.onnx takes {name!r} instead: its {entries} code(s), as the run's encoder computes them.",
        feature.column,
    )
    meaning = "that column's codes, as the run's encoder computes them"
    return OnnxFeature(graph.input(feature.column, INT64, meaning, entries, name=name))


def _joined(graph: OnnxGraph, model: onnx.ModelProto) -> onnx.ModelProto:
    """Join the encoder's graph and the model that it feeds into one ONNX model."""
    (prediction,) = model.graph.output
    output = graph.unused_name("prediction")
    inputs = [
        helper.make_tensor_value_info(name, each.element_type, each.shape, each.meaning)
        for name, each in graph.inputs.items()
    ]
    outputs = [helper.make_value_info(output, prediction.type)]
    nodes = [helper.make_node(**node) for node in graph.nodes]
    nodes += [*model.graph.node, helper.make_node("Identity", [prediction.name], [output])]
    constants = [numpy_helper.from_array(values, name) for name, values in graph.constants.items()]
    return helper.make_model(
        helper.make_graph(nodes, "pipeline", inputs, outputs, [*constants, *model.graph.initializer]),
        ir_version=model.ir_version,
        opset_imports=[*model.opset_import, helper.make_opsetid(ML_DOMAIN, ML_OPSET)],
        functions=model.functions,
        producer_name="table2graph",
    )


def _describe_encoder(encoder: Encoder, graph: OnnxGraph) -> dict[str, Any]:
    schema = encoder.schema
    target = schema.target
    inputs: dict[str, list[str]] = {column: [] for column in schema.columns}
    for name, each in graph.inputs.items():
        inputs[each.column].append(name)
    return {
        "format": "table2graph export",
        "version": VERSION,
        "target": {"name": target.name, "task": target.task, "classes": target.classes},
        "named_classes": target.named_classes,
        "date_rewrites": {pattern: re.sub(r"\$\{(.)\}", r"\\g<\1>", new) for pattern, new in DATE_REWRITES.items()},
        "date_shapes": {shape + AFTER_DATE: formats for shape, formats in DATE_SHAPES.items()},
        "positional": schema.positional,
        "missing_text": [*MISSING_TEXT, *schema.missing],
        "missing_numbers": [*MISSING_NUMBERS, *map(str.lower, schema.missing)],
        "clip": LIMIT,
        "features": encoder.describe_features(),
        "inputs": inputs,
    }
