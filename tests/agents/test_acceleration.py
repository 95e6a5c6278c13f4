"""The tuned update against the eager one."""

import inspect
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from lease_agents import acceleration, cql, iql, ppo, rebrac
from lease_agents.data import TrainingData
from lease_envs import LeaseWarning, ModelVectorEnv, load_training_set
from tests.agents.test_agents import SMALL, both, train, weights

pytestmark = pytest.mark.usefixtures("builds")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
EAGER = {"compile": "off", "precision": "float32", "capture": False}


def updates(agent, device="cpu", **options):
    """The metrics of eight updates, with new rewards after the fifth, and the weights after all."""
    args = replace(agent.Args(**SMALL), **EAGER | options)
    args = replace(args, expectile=0.7) if agent is iql else args
    data = TrainingData(load_training_set("LEASE-toy"), torch.device(device))
    (sampler := agent.Sampler(data, args)).set_rewards(data.training_set.rewards())
    torch.manual_seed(0)
    networks = agent.Agent(2, 2, args).to(device)
    update, _ = agent.make_update(networks, sampler, args, torch.Generator(device).manual_seed(0))
    metrics = []
    for step in range(1, 9):
        metrics.append([value.item() for value in update(step).values()])
        if step == 5:
            sampler.set_rewards(3 - data.steps.rewards.cpu().numpy())
    return torch.tensor(metrics), torch.cat([p.detach().flatten() for p in networks.parameters()])


@both
@pytest.mark.slow
def test_an_update_compiles_as_one_graph_and_agrees_with_eager(agent):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    tuned = updates(agent, compile="on")
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    torch.testing.assert_close(tuned, updates(agent), rtol=1e-3, atol=1e-4)


def test_float32_products_are_not_rounded():
    left, right = torch.randn(2, 2, 256, 256, generator=torch.Generator().manual_seed(0))
    with acceleration.matrix_products("float32", left.device):
        product = torch.bmm(left, right)
    torch.testing.assert_close(product.double(), left.double() @ right.double(), rtol=0, atol=2e-4)


@both
def test_coarser_products_stay_close_and_end_with_the_update(agent, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    coarse, exact = (updates(agent, precision=p)[0] for p in ("auto", "float32"))
    torch.testing.assert_close(coarse, exact, rtol=0.03, atol=0.03)
    assert (coarse - exact).abs().max() > 1e-4  # Or nothing was rounded at all.
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.slow
def test_without_a_compiler_an_agent_runs_and_says_that_it_is_slower(tmp_path):
    command = [sys.executable, "-m", "lease_agents.iql", "--env-id", "LEASE-toy", "--steps", "3"]
    broken = {
        "CXX": str(tmp_path / "no-compiler"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    result = subprocess.run(
        [*command, "--compile", "on"], env=os.environ | broken, text=True, capture_output=True
    )
    assert result.returncode == 0 and "Policy:" in result.stdout
    assert "training is slower" in result.stderr and "Traceback" not in result.stderr


@needs_gpu
@both
@pytest.mark.parametrize("mode", ["off", "on"])
def test_a_captured_update_agrees_with_eager(agent, mode):
    captured = updates(agent, "cuda", capture=True, compile=mode)
    torch.testing.assert_close(captured, updates(agent, "cuda"), rtol=1e-3, atol=1e-4)


@needs_gpu
@both
@pytest.mark.parametrize("stop", [4, 10, 15])
def test_refining_and_resuming_work_under_capture(agent, stop):
    options = {"env": "toy-paper", "refine": True, "steps": 40, "device": "cuda"}
    whole, part = train(agent, **options), train(agent, **options, stop_after=stop)
    resumed = train(agent, **options, resume=part["folder"])
    assert whole["refinement"]["pairs_kept"] > 0
    torch.testing.assert_close(weights(resumed), weights(whole))


def fake_compiler(monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.mark.parametrize("failure", ["TritonMissing", "GPUTooOldForTriton"])
def test_without_triton_an_agent_runs_and_says_that_it_is_slower(monkeypatch, failure):
    def backend(*_):
        old = [SimpleNamespace(name="K80", major=3, minor=7)] * (failure != "TritonMissing")
        raise getattr(torch._inductor.exc, failure)(*old, inspect.currentframe())

    fake_compiler(monkeypatch, backend)
    with pytest.warns(LeaseWarning, match="training is slower"):
        torch.testing.assert_close(updates(iql, compile="on"), updates(iql))


def test_one_process_compiles_any_number_of_runs(monkeypatch):
    graphs = []
    fake_compiler(monkeypatch, lambda graph, _: graphs.append(graph) or graph)
    for size in range(1, 12):
        ones = torch.ones(size)
        function = acceleration.compiled(lambda: ones.sum(), "on", 1, ones.device)  # noqa: B023
        assert function() == size == len(graphs)


def test_a_callers_own_precision_setting_is_left_as_it_was():
    expected, backend = updates(iql), torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        torch.testing.assert_close(updates(iql), expected)
        assert backend.fp32_precision == "tf32"
    finally:
        backend.fp32_precision = before


@pytest.mark.parametrize("agent", [iql, cql, ppo, rebrac], ids=lambda agent: agent.AGENT)
def test_an_update_stays_on_its_device_and_never_waits_for_it(agent, monkeypatch):
    """Meta tensors stand in for a GPU's: they refuse to mix with the CPU's, and to be read."""
    meta, seeded = torch.device("meta"), torch.Generator()
    monkeypatch.setattr(torch, "Generator", lambda *_: seeded)
    monkeypatch.setattr(torch.optim, "Adam", lambda groups, **_: torch.optim.SGD(groups, 0.1))
    monkeypatch.setattr(torch.optim.SGD, "step", lambda _: None)
    own = {
        iql: {"expectile": 0.7},
        ppo: {"num_envs": 4, "rollout_steps": 2},
        rebrac: {"model_share": 0.5},
    }
    args = agent.Args(**SMALL, **EAGER, **own.get(agent, {}))
    data, networks = (
        TrainingData(load_training_set("LEASE-toy"), meta),
        agent.Agent(2, 2, args).to(meta),
    )
    count = 4 if agent is ppo else 32 * rebrac.REFRESH
    envs = ModelVectorEnv(
        "toy", count, guided=agent is ppo, standardise=False, autoreset_mode="SameStep", device=meta
    )
    envs.reset_tensors(seed=0)
    if agent is ppo:
        update, _ = ppo.make_update(networks, envs, data, args, seeded)
    else:
        update, _ = agent.make_update(
            networks, agent.Sampler(data, args), args, seeded, *[envs] * (agent is rebrac)
        )
    assert {value.device for value in update(1).values()} == {meta}
    assert all(p.grad.device == meta for p in networks.actor.parameters())
    assert torch.float64 not in {tensor.dtype for tensor in (*data.steps, *networks.parameters())}


def test_an_optimiser_from_a_gpus_checkpoint_steps_on_the_cpu():
    value = torch.nn.Parameter(torch.ones(1))
    optimiser = torch.optim.Adam([value], 0.25, fused=True)
    step = acceleration.stepper(optimiser, torch.device("cpu"))
    stored = optimiser.state_dict()
    stored["param_groups"][0]["capturable"] = True
    optimiser.load_state_dict(stored)
    value.sum().backward()
    step()
    assert value.item() == pytest.approx(0.75) and not optimiser.param_groups[0]["capturable"]


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("own", ["none", "tf32"])
def test_on_cuda_both_of_torchs_tf32_switches_agree(precision, own):
    """Torch 2.9 and 2.10 read the older one as they compile, which raises if the two differ."""
    backend = torch.backends.cuda.matmul
    backend.fp32_precision = own
    try:
        with acceleration.matrix_products(precision, torch.device("cuda")):
            assert backend.allow_tf32 == (backend.fp32_precision == "tf32") == (precision == "auto")
        assert backend.fp32_precision == own
    finally:
        backend.allow_tf32 = False
        backend.fp32_precision = "none"
