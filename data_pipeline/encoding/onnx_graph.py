"""An ONNX graph that is written as arithmetic on its values. It is a plain description, so it needs no onnx."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from data_pipeline.dataset.schema import Schema

FLOAT, INT32, INT64, STRING, DOUBLE = 1, 6, 7, 8, 11
"""The element types, as the ONNX standard numbers them."""
ML_DOMAIN = "ai.onnx.ml"
UNLISTED = -1


class Input(NamedTuple):
    """An input of the graph, which the caller makes from one column."""

    column: str
    element_type: int
    shape: list[int | str]
    meaning: str


class OnnxGraph:
    """Collects inputs, nodes and constants. Its own names start with `prefix`, and so are no column's."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.prefix = "t2g/"
        while any(column.startswith(self.prefix) for column in schema.columns):
            self.prefix += "_"
        self.inputs: dict[str, Input] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[dict[str, Any]] = []
        """The arguments of `onnx.helper.make_node` for each node."""

    def unused_name(self, name: str) -> str:
        """Make the name of a further input or of an output differ from every column's and input's."""
        while name in self.schema.columns or name in self.inputs:
            name += "_"
        return name

    def input(self, column: str, element_type: int, meaning: str, *width: int | str, name: str = "") -> "Value":
        """Add an input with a value for each row, or `width` of them. It has the column's name by default."""
        name = name or column
        self.inputs[name] = Input(column, element_type, ["rows", *width], meaning)
        return Value(self, name)

    def constant(self, values: Any) -> "Value":
        """A Python float is a double, and an int is an int64."""
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return Value(self, name)

    def apply(self, operator: str, *arguments: Any, output: str | None = None, **attributes: Any) -> "Value":
        names = [(each if isinstance(each, Value) else self.constant(each)).name for each in arguments]
        output = output or f"{self.prefix}value{len(self.nodes)}"
        self.nodes.append({"op_type": operator, "inputs": names, "outputs": [output], **attributes})
        return Value(self, output)


@dataclass(frozen=True)
class Value:
    """A tensor of a `OnnxGraph`. The other operand of an operator has the same type, or is a constant of it."""

    graph: OnnxGraph
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.apply(operator, self, *others, **attributes)

    __add__ = partialmethod(apply, "Add")
    __sub__ = partialmethod(apply, "Sub")
    __mul__ = partialmethod(apply, "Mul")
    __truediv__ = partialmethod(apply, "Div")
    __gt__ = partialmethod(apply, "Greater")
    __ge__ = partialmethod(apply, "GreaterOrEqual")
    equals = partialmethod(apply, "Equal")

    def __floordiv__(self, other: float) -> "Value":
        return (self / float(other)).apply("Floor")

    def __mod__(self, other: float) -> "Value":
        return self - self // other * float(other)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        return self.apply("Where", if_true, if_false)

    def cast(self, element_type: int) -> "Value":
        return self.apply("Cast", to=element_type)

    def count_reached(self, edges: ArrayLike) -> "Value":
        """Count the edges that are no larger than each double. edges: (any,), or (features, any) for each feature."""
        reached = self.apply("Unsqueeze", [-1]) >= np.asarray(edges, float)
        return reached.cast(INT64).apply("ReduceSum", [-1], keepdims=0)

    def look_up(self, codes: Mapping[str, int] | Mapping[int, int], default: int) -> "Value":
        """Map texts or integers to their codes. There must be at least one key."""
        keys = "keys_strings" if isinstance(next(iter(codes)), str) else "keys_int64s"
        table = {keys: list(codes), "values_int64s": list(codes.values()), "default_int64": default}
        return self.apply("LabelEncoder", domain=ML_DOMAIN, **table)

    def look_up_in_any_case(self, codes: Mapping[str, int], default: int, exact: Mapping[str, int]) -> "Value":
        """Text in another letter case counts as the key that it can mean, if that is one. exact: keys that win.

        Only the locale C is on every machine. It folds ASCII alone, so other letters are listed in their usual cases.
        """
        if all(key.lower() == key.upper() for key in codes):
            return self.look_up({**codes, **exact}, default)
        meanings = defaultdict(set)
        for key, code in codes.items():
            meanings[key.lower()].add(code)
        folded = {}
        ambiguous = {}
        for key, code in codes.items():
            if len(meanings[key.lower()]) > 1:
                ambiguous[key] = code
                continue
            for spelling in (key, key.lower(), key.upper(), key.title()):
                if spelling.lower() == key.lower():
                    folded[spelling.encode().lower().decode()] = code
        is_flat = len(self.graph.inputs[self.name].shape) == 1
        flat = self if is_flat else self.apply("Reshape", [-1])
        lowered = flat.apply("StringNormalizer", case_change_action="LOWER", locale="C")
        by_case = lowered.look_up(folded or {"": default}, default)
        by_case = by_case if is_flat else by_case.apply("Reshape", self.apply("Shape"))
        as_given = self.look_up({**ambiguous, **exact} or {"": UNLISTED}, UNLISTED)
        return as_given.equals(UNLISTED).choose(by_case, as_given)
