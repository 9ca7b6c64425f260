"""An ONNX graph that is written as arithmetic on its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 2
ROWS = "rows"


class Graph:
    """Collects inputs, nodes and constants. Its own names start with `prefix`, and so are no column's."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.inputs: dict[str, ValueInfoProto] = {}
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def input(self, name: str, element_type: int, meaning: str, *width: int | str) -> "Value":
        """A value for each row, or `width` of them."""
        self.inputs[name] = helper.make_tensor_value_info(name, element_type, [ROWS, *width], meaning)
        return Value(self, name)

    def constant(self, values: Any) -> "Value":
        """A Python float is a double, and an int is an int64."""
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return Value(self, name)

    def apply(self, operator: str, *arguments: Any, output: str | None = None, **attributes: Any) -> "Value":
        values = [each if isinstance(each, Value) else self.constant(each) for each in arguments]
        output = output or f"{self.prefix}value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [value.name for value in values], [output], **attributes))
        return Value(self, output)


@dataclass(frozen=True)
class Value:
    """A tensor of a `Graph`. The other operand of an operator has the same type, or is a constant of it."""

    graph: Graph
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.apply(operator, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("Div", other)

    def __floordiv__(self, other: float) -> "Value":
        return (self / float(other)).apply("Floor")

    def __mod__(self, other: float) -> "Value":
        return self - self // other * float(other)

    def __gt__(self, other: Any) -> "Value":
        return self.apply("Greater", other)

    def __ge__(self, other: Any) -> "Value":
        return self.apply("GreaterOrEqual", other)

    def equals(self, other: Any) -> "Value":
        return self.apply("Equal", other)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        return self.apply("Where", if_true, if_false)

    def cast(self, element_type: int) -> "Value":
        return self.apply("Cast", to=element_type)

    def as_column(self) -> "Value":
        """(rows,) as (rows, 1)."""
        return self.apply("Unsqueeze", [1])

    def look_up(self, codes: Mapping[str, int] | Mapping[int, int], default: int) -> "Value":
        """codes: by text or by integer, with at least one key."""
        keys = "keys_strings" if isinstance(next(iter(codes)), str) else "keys_int64s"
        table = {keys: list(codes), "values_int64s": list(codes.values()), "default_int64": default}
        return self.apply("LabelEncoder", domain=ML_DOMAIN, **table)
