"""A build and its judge on a device that is not the CPU. Meta tensors stand in for a GPU's."""

from concurrent.futures import Executor, Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo  # It cannot be imported while torch.Generator is replaced.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lease_envs
from lease_envs.base import optimisers
from lease_envs.rewards.networks import pretrain
from lease_envs.settings import Settings
from tests import toy

aten = torch.ops.aten


class Elsewhere(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does, and notes the width of each layer by its device.
    Meta tensors hold no values, so what is copied back is what was sent, or else made up."""

    def __init__(self):
        super().__init__()
        self.widths = {"cpu": set(), "meta": set()}
        self.sent, self.original = {}, torch.tensor

    def tensor(self, values, device=None, **options):
        found = self.original(values, device=device, **options)
        self.sent[found.untyped_storage()] = self.original(values, **options)
        return found

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = args[:1] if function is aten.index.Tensor else tree_leaves((args, kwargs))
        places = {x.device.type for x in given if isinstance(x, torch.Tensor) and x.ndim}
        if function is not aten.index_put.default:  # Indices may be the CPU's.
            assert len(places) < 2, f"{function} mixes devices"
        if function is aten.baddbmm.default:
            self.widths[args[0].device.type].add(args[0].shape[-1])
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            return True
        fetched = function is aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if fetched and args[0].is_meta:
            made_up = (0.01 * torch.rand(args[0].shape)).to(args[0].dtype)
            return self.sent.get(args[0].untyped_storage(), made_up)
        return function(*args, **kwargs)


class SameThread(Executor):
    """A dispatch mode sees only its own thread."""

    def __init__(self, *_, **__):
        pass

    def submit(self, work, *arguments):
        done = Future()
        done.set_result(work(*arguments))
        return done


@pytest.fixture
def elsewhere(monkeypatch):
    seeded = torch.Generator()
    monkeypatch.setattr(torch, "Generator", lambda *_: seeded)
    monkeypatch.setattr(optimisers, "ThreadPoolExecutor", SameThread)
    # Torch's fused Adam takes a GPU's tensors, but no meta tensors.
    adam = torch.optim.Adam
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, fused=None, **more: adam(*args, **more))
    with Elsewhere() as mode:
        monkeypatch.setattr(torch, "tensor", mode.tensor)
        yield mode


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
def test_a_build_and_its_judge_train_on_the_device_and_open_on_the_cpu(elsewhere):
    steps = dict.fromkeys(("dynamics_steps", "cloning_steps", "reward_steps", "refit_steps"), 2)
    settings = toy.TINY | steps | {"dynamics_width": 11, "reward_width": 13, "folds": 2}
    logs = toy.logs(length=12)
    build = lease_envs.build(
        "far", logs, model="paper", refinement="fresh", device="meta", **settings
    )
    assert build.manifest["results"]["refinement"]["pairs_kept"]
    lease_envs.evaluate("far", {"still": np.zeros_like}, device="meta")
    # The dynamics, the reward and the clones trained there.
    assert elsewhere.widths["meta"] >= {11, 13, 192, 256} and not elsewhere.widths["cpu"]
    assert np.isfinite(lease_envs.ModelEnv("far").reset()[0]).all()


def test_ratings_train_the_papers_reward_on_the_device(elsewhere, tmp_path):
    data = lease_envs.load_dataset(toy.logs())
    (tmp_path / "stars.csv").write_text("episode,rating\n0,1\n1,3\n2,5\n")
    labelled = lease_envs.load_preferences(tmp_path / "stars.csv", data).segments(data)
    settings = Settings().updated(reward_width=13, reward_steps=2).reward
    pretrain(
        labelled, (np.zeros(4, "f"), np.ones(4, "f")), settings, np.random.default_rng(0), "meta"
    )
    assert elsewhere.widths == {"meta": {13, 1}, "cpu": set()}


def test_a_gpu_that_cannot_run_a_kernel_gives_way_to_the_cpu_unless_it_was_named(monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: SimpleNamespace(add_=too_old))
    with pytest.warns(lease_envs.LeaseWarning, match="no kernel image.*runs on the CPU"):
        assert lease_envs.choose_device(None) == torch.device("cpu")
    with pytest.raises(lease_envs.LeaseError, match=r"--device cuda \(CUDA error: no kernel"):
        lease_envs.choose_device("cuda")


def test_refining_on_the_cpu_does_not_start_cuda_or_disturb_torchs_stream(builds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    refiner, before = lease_envs.Refiner("toy-paper", 4), torch.get_rng_state()
    assert refiner.step(1, lambda seen: 5 * torch.rand(len(seen), 2).numpy()) is not None
    assert torch.equal(torch.get_rng_state(), before)
