"""A policy as one ONNX file, which runs without this library.

The policy's own array code is traced into the graph, so the file computes what the library does.
"""

import json
from collections.abc import Sequence
from functools import partialmethod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, checker, helper, numpy_helper

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import write_atomically
from lease_envs.policies.policy import Policy
from lease_envs.policies.remembering import LARGEST_READING, within_limits

PRODUCER = "lease-rl"
OPSET = 17
IR_VERSION = 8
"""Old enough for the runtimes found on robots: ONNX Runtime 1.12 and later."""


class _Graph:
    """An ONNX graph under construction. Its methods mirror NumPy's functions of the same names."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: object, dtype: type = np.float32) -> "_Symbol":
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return _Symbol(self, name)

    def add(self, operator: str, *inputs: object, name: str = "", **attributes: Any) -> "_Symbol":
        """Add a node. Inputs that are not symbols become float32 constants."""
        symbols = [x if isinstance(x, _Symbol) else self.constant(x) for x in inputs]
        name = name or f"{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [x.name for x in symbols], [name], **attributes)
        )
        return _Symbol(self, name)

    where = partialmethod(add, "Where")
    minimum = partialmethod(add, "Min")
    maximum = partialmethod(add, "Max")
    tanh = partialmethod(add, "Tanh")
    sin = partialmethod(add, "Sin")
    cos = partialmethod(add, "Cos")
    exp = partialmethod(add, "Exp")
    floor = partialmethod(add, "Floor")

    def concatenate(self, parts: Sequence["_Symbol"], axis: int) -> "_Symbol":
        return self.add("Concat", *parts, axis=axis)

    def tile(self, x: "_Symbol", repeats: tuple[int, int]) -> "_Symbol":
        return self.add("Tile", x, self.constant(repeats, np.int64))

    def min(self, x: "_Symbol", axis: int) -> "_Symbol":
        return self.add("ReduceMin", x, axes=[axis], keepdims=0)

    def sum(self, x: "_Symbol", axis: int, keepdims: bool) -> "_Symbol":
        return self.add("ReduceSum", x, self.constant([axis], np.int64), keepdims=int(keepdims))

    def expand_dims(self, x: "_Symbol", axis: int) -> "_Symbol":
        return self.add("Unsqueeze", x, self.constant([axis], np.int64))


class _Symbol:
    """A traced value: a batch of rows, whose operators add nodes to its graph."""

    ndim = 2
    __array_ufunc__ = None

    def __init__(self, graph: _Graph, name: str) -> None:
        self.operations = graph
        self.name = name

    def _apply(self, operator: str, *others: object) -> "_Symbol":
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

    def __eq__(self, choices: object) -> "_Symbol":  # type: ignore[override]
        return self._apply("Equal", self.operations.constant(choices, np.int64))

    def __getitem__(self, index: tuple[slice, slice | list[int]]) -> "_Symbol":
        """Take some columns of all rows."""
        graph = self.operations
        columns = index[1]
        if not isinstance(columns, slice):
            return graph.add("Gather", self, graph.constant(columns, np.int64), axis=1)
        bounds = columns.start or 0, 2**31 if columns.stop is None else columns.stop, 1
        return graph.add("Slice", self, *(graph.constant([x], np.int64) for x in bounds))

    def clip(self, low: object, high: object) -> "_Symbol":
        return self._apply("Max", low)._apply("Min", high)

    def argmax(self, axis: int) -> "_Symbol":
        return self.operations.add("ArgMax", self, axis=axis, keepdims=0)


def _optional(graph: _Graph, name: str, size: int) -> _Symbol:
    """Return an optional input's value, or a row of NaN where it is left out."""

    def branch(operator: str, source: str) -> GraphProto:
        result = helper.make_tensor_value_info(f"{name}_{operator}", TensorProto.FLOAT, None)
        node = helper.make_node(operator, [source], [result.name])
        return helper.make_graph([node], operator, [], [result])

    return graph.add(
        "If",
        graph.add("OptionalHasElement", _Symbol(graph, name)),
        then_branch=branch("OptionalGetElement", name),
        else_branch=branch("Identity", graph.constant(np.full((1, size), np.nan)).name),
    )


def to_onnx(policy: Policy) -> ModelProto:
    """Convert a policy to an ONNX model.

    Args:
        policy: The policy.

    Returns:
        A model from `observations` [N, O] to `actions` [N, A] and `familiarity` [N]. If the policy
        has a memory, it also takes `state`, which is zeros at first, and gives `next_state`.
        The input `applied` [N, A] is optional: it is what the actuators got at the last step.
    """
    policy = policy.without_logged_rows()
    graph = _Graph()
    describe = helper.make_tensor_value_info
    inputs = [describe("observations", TensorProto.FLOAT, ["N", len(policy.observation_names)])]
    outputs = []

    def output(name: str, value: _Symbol, *shape: int, kind: int = TensorProto.FLOAT) -> None:
        graph.add("Identity", value, name=name)
        outputs.append(describe(name, kind, ["N", *shape]))

    given = _Symbol(graph, "observations")
    sound = abs(given) < LARGEST_READING
    all_sound = graph.min(graph.where(sound, 1, 0), axis=1)
    readings = graph.where(sound, given, policy.usual_readings)
    size = len(policy.action_low)
    applied = _optional(graph, "applied", size) + readings[:, :1] * 0
    if policy.state_size:
        inputs.append(describe("state", TensorProto.FLOAT, ["N", policy.state_size]))
        state = _Symbol(graph, "state")
        state = graph.where(abs(state) < LARGEST_READING, state, 0)
        actions, state, health = policy.controller.step(
            policy.act, given, applied, state, policy.usual_readings
        )
    else:
        actions, health = policy.act(readings), all_sound
        if not policy.channels.discrete:
            held = within_limits(policy.memory, readings, applied)
            held = graph.where(abs(applied) < LARGEST_READING, held, actions)
            actions = graph.where(graph.expand_dims(all_sound, 1) > 0, actions, held)
    rows = helper.make_tensor_type_proto(TensorProto.FLOAT, ["N", size])
    inputs.append(helper.make_value_info("applied", helper.make_optional_type_proto(rows)))
    if policy.channels.discrete:
        output("actions", actions, kind=TensorProto.INT64)
    else:
        output("actions", actions, size)
    if policy.coverage is not None:
        familiarity = policy.coverage.familiarity(policy.reading_features(readings))
        output("familiarity", familiarity * health)
    if policy.state_size:
        output("next_state", state, policy.state_size)

    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    facts = {
        "observation_names": policy.observation_names,
        "action_names": policy.action_names,
        "action_low": policy.action_low.tolist(),
        "action_high": policy.action_high.tolist(),
        "doubts": policy.doubts,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    checker.check_model(model, full_check=True)
    return model


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return not start or PRODUCER.encode() in start


def write_onnx(policy: Policy, path: str | PathLike[str], force: bool = False) -> None:
    """Write a policy as one ONNX file.

    Args:
        policy: The policy, such as `load_policy` returns.
        path: A .onnx file in a folder that exists.
        force: Write it even if it has `doubts`. They go into the file's metadata.

    Raises:
        LeaseError: If the policy has doubts, or the path is invalid or holds another kind of file.

    Examples:
        >>> write_onnx(lease_envs.load_build("tank").guide, "guide.onnx")
        >>> Path("guide.onnx").exists()
        True
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or not path.parent.is_dir():
        raise LeaseError(f"Will not write {path}. Name a .onnx file in a folder that exists.")
    if path.exists() and not _is_ours(path):
        raise LeaseError(f"{path} exists and is not a policy of ours. Choose another name.")
    if policy.doubts and not force:
        raise LeaseError(
            f"This policy is not safe to deploy. {' '.join(policy.doubts)} To write it all the "
            "same, add --force, or force=True in Python."
        )
    write_atomically(path, to_onnx(policy).SerializeToString())
