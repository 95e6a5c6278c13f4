"""What is compared: each variant is a few settings of the build and of the agent."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variant:
    build: dict[str, Any] = field(default_factory=dict)
    agent: dict[str, Any] = field(default_factory=dict)
    agents: tuple[str, ...] = ("cql", "iql")


def _paper(refinement: str = "lease", agent: dict[str, Any] | None = None, **build: Any) -> Variant:
    """The paper's reward, refined during training unless it is FEWER, without episode weighting."""
    flags: dict[str, Any] = {"refine": refinement != "fewer", "episode_weighting": False}
    flags |= {"refinement": refinement} if flags["refine"] else {}
    # The run starts from the pretrained reward, so refining in the build would be wasted.
    return Variant({"model": "paper", "refinement": "fewer", **build}, flags | (agent or {}))


def _ours(agents: tuple[str, ...] = ("cql", "iql"), **agent: Any) -> Variant:
    flags = {"refine": False, "episode_weighting": True, **agent}
    return Variant({"model": "bayesian"}, flags, agents)


VARIANTS = {
    "lease": _paper(),
    "fewer": _paper("fewer"),
    "fresh": _paper("fresh"),
    "surf": _paper("surf"),
    "2000-labels": _paper("fewer", num_labels=2000),
    "20-labels": _paper(num_labels=20),
    **{f"horizon-{steps}": _paper(agent={"horizon": steps}) for steps in (10, 100, 200)},
    # The paper does not say how briefly it trained these two.
    "weak-model": _paper(dynamics_steps=1000),
    "weakest-model": _paper(dynamics_steps=100),
    "default": _ours(),
    "default-unweighted": _ours(episode_weighting=False),
    "lease-weighted": _paper(agent={"episode_weighting": True}),
    **{f"{reward}-reward": _ours(control=reward) for reward in ("true", "constant", "random")},
    # With no weight on the advantage, IQL's actor only clones.
    "cloning": _ours(("iql",), inverse_temperature=0.0, episode_weighting=False),
    "cloning-weighted": _ours(("iql",), inverse_temperature=0.0),
}
