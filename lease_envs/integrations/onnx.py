"""A policy as one ONNX file, which runs without this library."""

import json
from os import PathLike
from pathlib import Path

from onnx import ModelProto, TensorProto, checker, helper

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.files import write_atomically
from lease_envs.integrations.onnx_tracing import Graph, Symbol
from lease_envs.policies.policy import LARGEST_READING, Policy
from lease_envs.policies.remembering import next_state, recall, state_size, within_limits

PRODUCER = "lease-rl"
OPSET = 17
IR_VERSION = 8
"""Old enough for the runtimes found on robots: ONNX Runtime 1.12 and later."""


def to_onnx(policy: Policy) -> ModelProto:
    """Convert a policy to an ONNX model.

    Args:
        policy: The policy.

    Returns:
        A model from `observations` [N, O] to `actions` [N, A] and `familiarity` [N]. If the policy
        has a memory, it also takes `state`, which is zeros at first, and gives `next_state`.
    """
    policy = policy.without_logged_rows()
    graph = Graph()
    describe = helper.make_tensor_value_info
    inputs = [describe("observations", TensorProto.FLOAT, ["N", len(policy.observation_names)])]
    outputs = []

    def output(name: str, value: Symbol, *shape: int, kind: int = TensorProto.FLOAT) -> None:
        graph.add("Identity", value, name=name)
        outputs.append(describe(name, kind, ["N", *shape]))

    given = Symbol(graph, "observations")
    sound = abs(given) < LARGEST_READING
    observations = readings = graph.where(sound, given, policy.usual_readings)
    past = state_size(policy.memory)
    if policy.state_size:
        inputs.append(describe("state", TensorProto.FLOAT, ["N", policy.state_size]))
        state = Symbol(graph, "state")
        state = graph.where(abs(state) < LARGEST_READING, state, 0)
        observations = recall(policy.memory, readings, state[:, :past])
    actions = policy.act(observations)
    queues = []
    if policy.chunking is not None:
        actions, queue = policy.chunking.follow(actions, state[:, past:])
        actions = within_limits(policy.memory, observations, actions)
        queues.append(queue)
    if policy.channels.discrete:
        output("actions", actions, kind=TensorProto.INT64)
    else:
        output("actions", actions, len(policy.action_low))
    if policy.coverage is not None:
        familiarity = policy.coverage.familiarity(policy.reading_features(readings))
        output("familiarity", familiarity * graph.min(graph.where(sound, 1, 0), axis=1))
    if policy.state_size:
        remembered = next_state(policy.channels, observations, actions)
        output("next_state", graph.concatenate([remembered, *queues], axis=1), policy.state_size)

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


def write_onnx(policy: Policy, path: str | PathLike[str]) -> None:
    """Write a policy as one ONNX file. Each of its `doubts` is a warning, and goes into the
    metadata.

    Args:
        policy: The policy, such as `load_policy` returns.
        path: A .onnx file in a folder that exists.

    Raises:
        LeaseError: If the path is invalid, or holds a file that is not one of our policies.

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
    for doubt in policy.doubts:
        warn(doubt)
    write_atomically(path, to_onnx(policy).SerializeToString())
