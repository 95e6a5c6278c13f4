"""A policy as one ONNX file, which runs without this library."""

import json
from os import PathLike
from pathlib import Path

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import write_atomically
from lease_envs.learning.policy import Layers, Policy

try:
    from onnx import ModelProto, NodeProto, TensorProto, checker, helper, numpy_helper
except ImportError as error:
    raise LeaseError(
        'Deploying needs the onnx extra. In the lease-rl folder, run: pip install ".[onnx]"'
    ) from error

OPSET, IR_VERSION = 17, 8
"""Old enough for the runtimes found on robots: ONNX Runtime 1.12 and later."""


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: object, name: str = "", **attributes: object) -> str:
        """A node, whose inputs are other nodes' names or constants. Returns its name."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array, value = np.asarray(value, np.float32), f"constant_{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(array, value))
            names.append(value)
        name = name or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))  # type: ignore[arg-type]
        return name

    def network(self, x: str, layers: Layers, activation: str) -> str:
        for depth, (weight, bias) in enumerate(layers):
            if depth and activation == "silu":
                x = self.add("Mul", x, self.add("Sigmoid", x))
            elif depth:
                x = self.add(activation.title(), x)
            x = self.add("Gemm", x, weight, bias, transB=1)
        return x


def to_onnx(policy: Policy) -> ModelProto:
    """From `observations` [N, O] to `actions`, and `familiarity` [N] if the policy has it."""
    graph, low, high = _Graph(), policy.action_low, policy.action_high
    add, describe = graph.add, helper.make_tensor_value_info
    x = add("Div", add("Sub", "observations", policy.observation_mean), policy.observation_std)
    y = graph.network(x, policy.layers, policy.activation)
    y = add("Tanh", y) if policy.squash == "tanh" else y
    if policy.correction is not None:
        moves = add("Clip", graph.network(x, policy.correction, policy.activation), -1, 1)
        y = add("Add", y, add("Mul", moves, policy.reach))
    if policy.squash == "argmax":
        outputs = [
            describe(add("ArgMax", y, name="actions", axis=1, keepdims=0), TensorProto.INT64, ["N"])
        ]
    else:
        scaled = add("Add", add("Mul", add("Add", y, 1), (high - low) / 2), low)
        actions = add("Min", add("Max", scaled, low), high, name="actions")
        outputs = [describe(actions, TensorProto.FLOAT, ["N", len(low)])]
    if (coverage := policy.coverage) is not None:
        points = coverage.points
        others = add("Gemm", x, -2 * points, (points * points).sum(1), transB=1)
        own = add("ReduceSumSquare", x, axes=[1], keepdims=0)
        nearest = add("Relu", add("Add", add("ReduceMin", others, axes=[1], keepdims=0), own))
        add("Exp", add("Mul", nearest, -np.log(2) / coverage.radius**2), name="familiarity")
        outputs.append(describe("familiarity", TensorProto.FLOAT, ["N"]))
    inputs = [describe("observations", TensorProto.FLOAT, ["N", len(policy.observation_mean)])]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION,
        producer_name="lease-rl",
    )  # fmt: skip
    facts = {"observation_names": policy.observation_names, "action_names": policy.action_names}
    facts |= {"action_low": low.tolist(), "action_high": high.tolist()}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    checker.check_model(model, full_check=True)
    return model


def write_onnx(policy: Policy, path: str | PathLike[str]) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or not path.parent.is_dir():
        raise LeaseError(f"Will not write {path}. Name a .onnx file in a folder that exists.")
    write_atomically(path, to_onnx(policy).SerializeToString())
