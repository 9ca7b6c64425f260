"""The files of an export: the model as ONNX with and without its encoder, that as JSON, and a script for raw rows."""

import json
import logging
import re
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from math import inf, nan
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper

from data_pipeline.dataset.schema import DAY, FIRST_VALUE, LIMIT, MISSING, MISSING_NUMBERS, MISSING_TEXT, RARE, Scale
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.feature_kind import Coder
from data_pipeline.encoding.kinds.kind_registry import kind_of
from data_pipeline.encoding.onnx_graph import DOUBLE, FLOAT, INT32, INT64, ML_DOMAIN, UNLISTED, OnnxGraph, Value
from data_pipeline.encoding.values.notations import AFTER_DATE, DATE_REWRITES, DATE_SHAPES
from data_pipeline.errors import InputError

VERSION = 7
"""The format of encoder.json. Version 2 adds `constant`, `empty_is_value` and `flags` to each feature.
Version 3 adds lists, text, vectors, and each feature's `unit`, `notation` and `zone`. Version 4 adds whole lists.
Version 5 adds `is_local`, `is_trend` and `printed_missing`, the spellings of dates, and the classes that are named.
Version 6 adds `inputs`: for each column, the names of its inputs in pipeline.onnx.
Version 7 adds `outputs` and `thresholds`, exposures, offsets and sequences.
"""
ML_OPSET = 2
LARGEST_INLINE_BYTES = 1.5e9
"""An ONNX file ends at 2 GB. Larger weights go into a file beside it, which a vocabulary cannot."""
BYTES_OF_A_KEY = 24
"""A key's size in an ONNX table, besides its text: its code, their tags, and the spelling 117.0 of a whole number."""


def write_export(run: Path, module: torch.nn.Module, folder: Path, facts: dict[str, Any]) -> None:
    """facts: what the description and the metadata hold besides the encoder."""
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
    shutil.copyfile(Path(__file__).with_name("score.py"), folder / "score.py")
    write_encoder(encoder, folder, facts)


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
    features = [kind_of(coder.feature).to_onnx(graph, coder) for coder in coders]
    numeric = [i for i, coder in enumerate(coders) if not coder.feature.is_text]
    codes = [feature for i, feature in enumerate(features) if i not in numeric]
    numbers = codes[0].cast(DOUBLE) if codes else None
    if numeric:
        own_codes, numbers = _encode_numbers([features[i] for i in numeric], [coders[i] for i in numeric])
        codes.append(own_codes)
    assert numbers

    # Here each feature's entries are side by side, and numbers come last. The model has the lists' values last.
    feature_of = encoder.schema.feature_of
    order = np.argsort(np.lexsort([feature_of, np.isin(feature_of, numeric)]))
    graph.apply("Concat", *codes, axis=1).cast(INT32).apply("Gather", order, axis=1, output=codes_name)
    after_a_zero = [numeric.index(i) + 1 if i in numeric else 0 for i in feature_of]
    numbers.apply("Pad", [0, 1, 0, 0]).cast(FLOAT).apply("Gather", after_a_zero, axis=1, output=numbers_name)


def _encode_numbers(columns: Sequence[Value], coders: Sequence[Coder]) -> tuple[Value, Value]:
    """The ONNX form of `NumberCoder` and of `Scale`: the codes and the standardised numbers, both (rows, features).

    columns: each (rows,). A feature without a scale has the number 0.
    """
    graph = columns[0].graph
    values = graph.apply("Concat", *columns, axis=0).apply("Reshape", [len(columns), -1]).apply("Transpose")
    values = _capped(_as_in_training(values, coders), coders)
    is_missing = values.apply("IsNaN")
    has_scale = np.array([coder.feature.scale is not None for coder in coders])
    standardised = _standardised(values, [coder.feature.scale or Scale() for coder in coders])
    numbers = is_missing.apply("Or", ~has_scale).choose(0.0, standardised)
    return is_missing.choose(MISSING, _codes(values, coders)), numbers


def _as_in_training(values: Value, coders: Sequence[Coder]) -> Value:
    never_varied = np.array([coder.never_varied for coder in coders])
    if not never_varied.any():
        return values
    constants = [
        nan if coder.profile.constant is None or not coder.never_varied else coder.profile.constant for coder in coders
    ]
    if_missing = np.where([coder.feature.missing_share > 0 for coder in coders], nan, constants)
    pinned = values.apply("IsNaN").choose(if_missing, np.array(constants, float))
    return values.graph.constant(never_varied).choose(pinned, values)


def _capped(values: Value, coders: Sequence[Coder]) -> Value:
    """The ONNX form of `Feature.capped`."""
    horizons = np.array([inf if coder.feature.horizon is None else coder.feature.horizon for coder in coders])
    if np.isinf(horizons).all():
        return values
    is_time = values.graph.constant([coder.feature.form == "time" for coder in coders])
    return (values > horizons).choose(is_time.choose((values - horizons) % DAY, 0.0) + horizons, values)


def _codes(values: Value, coders: Sequence[Coder]) -> Value:
    edges = np.full((len(coders), 1 + max(len(coder.feature.edges) for coder in coders)), nan)
    for own, coder in zip(edges, coders, strict=True):
        own[: len(coder.feature.edges)] = coder.feature.edges
    shared = values.count_reached(edges) + [coder.first_bucket if coder.feature.buckets else RARE for coder in coders]
    known = sorted({int(number) for coder in coders for number in coder.known})
    if not known:
        return shared
    # A whole number is first given a small index, which then has room for the feature beside it.
    keys = {number: len(coders) * i for i, number in enumerate(known, 1)}
    codes = {
        keys[int(number)] + feature: FIRST_VALUE + position
        for feature, coder in enumerate(coders)
        for position, number in enumerate(coder.known)
    }
    whole = values.cast(INT64)
    key = whole.cast(DOUBLE).equals(values).choose(whole.look_up(keys, 0), 0)
    listed = (key + np.arange(len(coders))).look_up(codes, UNLISTED)
    return listed.equals(UNLISTED).choose(shared, listed)


def _standardised(values: Value, scales: Sequence[Scale]) -> Value:
    centre, width, mean, deviation = np.array([(x.centre, x.width, x.mean, x.deviation) for x in scales], float).T
    shifted = (values - centre) / width
    size = shifted.apply("Abs").apply("Min", 1e150)  # onnxruntime has Asinh only in single precision
    squashed = shifted.apply("Sign") * (size + (size * size + 1.0).apply("Sqrt")).apply("Log")
    shifted = values.graph.constant([scale.heavy for scale in scales]).choose(squashed, shifted)
    return ((shifted - mean) / deviation).apply("Clip", -LIMIT, LIMIT)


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
        "features": list(map(_describe_feature, encoder.coders)),
        "inputs": inputs,
    }


def _describe_feature(coder: Coder) -> dict[str, Any]:
    return asdict(coder.feature) | {
        "values": coder.known.to_list(),
        "constant": coder.profile.constant,
        "empty_is_value": coder.profile.empty_code != MISSING,
        "flags": coder.flags,
        "printed_missing": coder.printed_missing,
    }
