"""Tracing array code into an ONNX graph, so that the file runs the very code that the library
does."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Graph:
    """An ONNX graph under construction. Its methods mirror NumPy's functions of the same names."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: object, dtype: type = np.float32) -> "Symbol":
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Symbol(self, name)

    def add(self, operator: str, *inputs: object, name: str = "", **attributes: Any) -> "Symbol":
        """Add a node. Inputs that are not symbols become float32 constants."""
        symbols = [x if isinstance(x, Symbol) else self.constant(x) for x in inputs]
        name = name or f"{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [x.name for x in symbols], [name], **attributes)
        )
        return Symbol(self, name)

    where = partialmethod(add, "Where")
    minimum = partialmethod(add, "Min")
    maximum = partialmethod(add, "Max")
    tanh = partialmethod(add, "Tanh")
    sin = partialmethod(add, "Sin")
    cos = partialmethod(add, "Cos")
    exp = partialmethod(add, "Exp")
    floor = partialmethod(add, "Floor")

    def concatenate(self, parts: Sequence["Symbol"], axis: int) -> "Symbol":
        return self.add("Concat", *parts, axis=axis)

    def tile(self, x: "Symbol", repeats: tuple[int, int]) -> "Symbol":
        return self.add("Tile", x, self.constant(repeats, np.int64))

    def min(self, x: "Symbol", axis: int) -> "Symbol":
        return self.add("ReduceMin", x, axes=[axis], keepdims=0)

    def sum(self, x: "Symbol", axis: int, keepdims: bool) -> "Symbol":
        return self.add("ReduceSum", x, self.constant([axis], np.int64), keepdims=int(keepdims))

    def expand_dims(self, x: "Symbol", axis: int) -> "Symbol":
        return self.add("Unsqueeze", x, self.constant([axis], np.int64))


class Symbol:
    """A traced value: a batch of rows, whose operators add nodes to its graph."""

    ndim = 2
    __array_ufunc__ = None

    def __init__(self, graph: Graph, name: str) -> None:
        self.operations = graph
        self.name = name

    def _apply(self, operator: str, *others: object) -> "Symbol":
        return self.operations.add(operator, self, *others)

    __add__ = __radd__ = partialmethod(_apply, "Add")
    __mul__ = __rmul__ = partialmethod(_apply, "Mul")
    __sub__ = partialmethod(_apply, "Sub")
    __truediv__ = partialmethod(_apply, "Div")
    __matmul__ = partialmethod(_apply, "MatMul")
    __gt__ = partialmethod(_apply, "Greater")
    __lt__ = partialmethod(_apply, "Less")
    __abs__ = partialmethod(_apply, "Abs")
    relu = partialmethod(_apply, "Relu")

    def __eq__(self, choices: object) -> "Symbol":  # type: ignore[override]
        return self._apply("Equal", self.operations.constant(choices, np.int64))

    def __getitem__(self, index: tuple[slice, slice | list[int]]) -> "Symbol":
        """Take some columns of all rows."""
        graph = self.operations
        columns = index[1]
        if not isinstance(columns, slice):
            return graph.add("Gather", self, graph.constant(columns, np.int64), axis=1)
        bounds = columns.start or 0, 2**31 if columns.stop is None else columns.stop, 1
        return graph.add("Slice", self, *(graph.constant([x], np.int64) for x in bounds))

    def clip(self, low: object, high: object) -> "Symbol":
        return self._apply("Max", low)._apply("Min", high)

    def argmax(self, axis: int) -> "Symbol":
        return self.operations.add("ArgMax", self, axis=axis, keepdims=0)
