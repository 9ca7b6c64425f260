"""An ONNX graph that is written as arithmetic on its values."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 2
ROWS = "rows"
UNLISTED = -1


class Graph:
    """Collects inputs, nodes and constants. Its own names start with `prefix`, and so are no column's."""

    def __init__(self, columns: Collection[str]) -> None:
        self.columns = columns
        self.prefix = "t2g/"
        while any(column.startswith(self.prefix) for column in columns):
            self.prefix += "_"
        self.inputs: dict[str, ValueInfoProto] = {}
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def unused_name(self, name: str) -> str:
        """For an input or an output that is no column."""
        while name in self.columns or name in self.inputs:
            name += "_"
        return name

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
        lowered = self.apply("Reshape", [-1]).apply("StringNormalizer", case_change_action="LOWER", locale="C")
        by_case = lowered.look_up(folded or {"": default}, default).apply("Reshape", self.apply("Shape"))
        as_given = self.look_up({**ambiguous, **exact} or {"": UNLISTED}, UNLISTED)
        return as_given.equals(UNLISTED).choose(by_case, as_given)
