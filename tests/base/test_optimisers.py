import pytest
import torch

from lease_envs.base.optimisers import Adam, Soap, minimise


def test_our_adam_takes_torchs_steps():
    ours, theirs = (torch.linspace(-1, 2, 6).view(1, 2, 3).requires_grad_() for _ in range(2))
    adam = Adam([ours], 0.99)
    reference = torch.optim.Adam([theirs], 0.1, betas=(0.9, 0.99))
    for _ in range(5):
        adam.step(torch.autograd.grad(ours.sin().sum(), ours), 0.1)
        reference.zero_grad()
        theirs.sin().sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_soap_solves_a_regression_on_correlated_inputs_that_stalls_adam():
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q
    inputs = torch.randn(200, 8, generator=generator) * torch.logspace(0, -2, 8) @ axes
    wanted = torch.randn(2, 8, 3, generator=generator)

    def miss(method):
        weights = torch.zeros(2, 8, 3)
        options = {"steps": 200, "learning_rate": 0.1, "decay": True, "method": method}
        minimise(
            lambda: (inputs @ (weights - wanted)).square().mean(), [weights], title="", **options
        )
        return (weights - wanted).abs().max()

    assert miss(Soap) < 0.05 and miss(Adam) > 0.5


def test_training_leaves_the_callers_arithmetic_alone():
    value = torch.ones(1)
    with torch.no_grad():
        minimise(value.sum, [value], steps=3, learning_rate=0.1, title="")
    assert value.item() == pytest.approx(0.7) and torch.tensor(1e-40) * 2 > 0
