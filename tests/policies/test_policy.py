"""The policy format, and deploying it."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from lease_envs import LeaseError, Policy, cli, load_dataset, load_policy
from tests import toy


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.SiLU])
def test_a_policy_keeps_its_activation(activation, tmp_path):
    data, actor = (
        load_dataset(toy.logs(3)),
        nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 2)),
    )
    Policy.from_network(actor, data).save(tmp_path)
    x = torch.tensor(
        (data.observations - data.observations.mean(0, float)) / data.observations.std(0, float)
    )
    share = (actor(x.float()).tanh().detach().numpy() + 1) / 2
    expected = data.actions.min(0) + share * np.ptp(data.actions, axis=0)
    np.testing.assert_allclose(load_policy(tmp_path)(data.observations), expected, atol=1e-3)


@pytest.mark.parametrize(
    "layer", [nn.LeakyReLU(), nn.GELU(), nn.Sequential(nn.LayerNorm(8), nn.ReLU())]
)
def test_an_actor_that_the_format_cannot_hold_is_refused(layer):
    torch.manual_seed(0)
    with pytest.raises(LeaseError, match="cannot hold"):
        Policy.from_network(
            nn.Sequential(nn.Linear(2, 8), layer, nn.Linear(8, 2)), load_dataset(toy.logs(3))
        )


def random_policy(width=6, discrete=False, activation=nn.ReLU):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=2000) if discrete else rng.uniform(-2, 7, (2000, 3))
    arrays = {"observations": rng.normal(50, 2, (2000, width)), "actions": actions}
    data = load_dataset(arrays | {"timeouts": np.arange(2000) % 100 == 99})
    data = toy.named(data, [f"Höhe {i}" for i in range(width)])
    clone, corrector = (
        nn.Sequential(nn.Linear(width, 16), activation(), nn.Linear(16, 3)) for _ in "12"
    )
    corrector[2].weight.data *= 8  # So that some corrections are clipped.
    policy = replace(Policy.from_network(clone, data), reach=np.float32([0.5, 1, 3]))
    return policy.with_correction(corrector, data), data


def test_observations_are_taken_in_the_form_that_they_were_logged_in():
    policy, data = random_policy()
    x = data.observations[:4]
    expected = policy(x)
    forms = [
        x.reshape(4, 2, 3),
        by_name := {f"Höhe {i}": x[:, i] for i in (3, 1, 5, 0, 2, 4)},
        by_name | {"task": "push", "image": np.zeros((4, 8, 8, 3))},
        pd.DataFrame(by_name),
        pd.DataFrame(by_name).to_dict("records"),
    ]
    for form in forms:
        np.testing.assert_allclose(policy(form), expected, atol=1e-5)
    for one in (x[0].reshape(2, 3), pd.DataFrame(by_name).iloc[0]):
        np.testing.assert_allclose(policy(one), expected[0], atol=1e-5)
    with pytest.raises(LeaseError, match=r"6 values, but these have shape \(4, 5\)"):
        policy(x[:, :5])
    with pytest.raises(LeaseError, match="lacks 'Höhe 4'"):
        policy(toy.without(by_name, "Höhe 4") | {"other": x[:, 4]})
    with pytest.raises(LeaseError, match="NaN or infinity in Höhe 1"):
        policy([50, np.nan, 50, 50, 50, 50])


def test_familiarity_falls_below_a_half_only_outside_the_data():
    policy, _ = random_policy(width=3)
    fresh = np.random.default_rng(1).normal(50, 2, (3000, 3))
    assert 0.002 < (policy.familiarity(fresh) < 0.5).mean() < 0.03
    assert policy.familiarity([50, 50, 50]) > 0.9 > 0.01 > policy.familiarity([50, 66, 50])


RUNTIME = """
import json, sys, numpy, onnxruntime
model = onnxruntime.InferenceSession("policy.onnx")
outputs = model.run(None, {"observations": numpy.load("x.npy")})
facts = {k: json.loads(v) for k, v in model.get_modelmeta().custom_metadata_map.items()}
assert not {"lease_envs", "torch"} & {*sys.modules}
print(json.dumps([facts, *(output.tolist() for output in outputs)]))
"""


@pytest.mark.parametrize(
    ("discrete", "activation"), [(False, nn.SiLU), (False, nn.Tanh), (True, nn.ReLU)]
)
def test_a_deployed_policy_runs_alone_and_acts_the_same(tmp_path, discrete, activation):
    policy, data = random_policy(discrete=discrete, activation=activation)
    policy.save(tmp_path)
    np.save("x.npy", x := np.random.default_rng(2).normal(50, 3, (200, 6)).astype("f"))
    cli.main(["deploy", str(tmp_path), "policy.onnx"])
    facts, actions, familiarity = json.loads(
        subprocess.check_output([sys.executable, "-c", RUNTIME])
    )
    np.testing.assert_allclose(actions, load_policy(tmp_path)(x), atol=2e-4)
    np.testing.assert_allclose(actions, policy(x), atol=2e-4)
    np.testing.assert_allclose(familiarity, policy.familiarity(x), atol=1e-4)
    assert len(np.unique(actions)) > 1 and facts["observation_names"][5] == "Höhe 5"
    assert facts["action_high"] == data.action_high.tolist()
    with pytest.raises(SystemExit, match=r"Name a \.onnx file"):
        cli.main(["deploy", str(tmp_path), "policy.safetensors"])
