"""The candidate policies that `improve` trains, and their order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lease_envs import Build

CAREFUL = "--preset careful --hidden-units 64"
BOLD = "--preset bold --hidden-units 64"
"""A correction to the guide needs only 64 hidden units, which saves a quarter of the time."""
WIDE = "--reach 10 --exploration 0.25 --final-exploration 0.08"
SMALL_PLANT = 8
"""With more measured channels than this there are usually contacts, where gradients mislead."""


@dataclass(frozen=True)
class Candidate:
    name: str
    agent: str
    steps: int
    flags: str = ""
    stage: int = 1
    """A later stage is the same kind of candidate, trained afresh for longer."""

    @property
    def trains_in_model(self) -> bool:
        return self.agent in ("ppo", "bptt", "pid")

    @property
    def folder_name(self) -> str:
        return self.name if self.stage == 1 else f"{self.name}-{self.stage}"

    def next_stage(self, steps: int) -> "Candidate":
        return replace(self, steps=steps, stage=self.stage + 1)


REBRAC = Candidate("rebrac", "rebrac", 24_000, "--cloning-weight 0.02")

IQL = Candidate(
    "iql-stitching",
    "iql",
    6000,
    "--no-episode-weighting --inverse-temperature 10 --target-rate 0.02",
)

BC = Candidate("bc", "bc", 15_000)

PID = Candidate("pid", "pid", 50)

GENTLE_PID = Candidate("pid-gentle", "pid", 50, "--max-travel 1.2")
"""It shows what can be had with about the logs' own actuator travel."""

PID_WITH_NETWORK = Candidate("pid-network", "pid", 200, "--preset network")

BPTT = Candidate("bptt", "bptt", 250)

CAREFUL_BPTT = Candidate("bptt-careful", "bptt", 120, "--preset careful")

# Given time, PPO finds ways not to fall that work only in a model, and the judge's model often
# agrees. So where episodes terminate, every PPO is heavily penalised for ensemble disagreement.
WITH_ENDS = (
    Candidate("ppo-careful", "ppo", 200, CAREFUL),
    REBRAC,
    Candidate("ppo-near", "ppo", 140, f"{CAREFUL} --reach 3 --disagreement-penalty 2"),
    IQL,
)

WITHOUT_ENDS = (
    # For goals behind a detour, which need a higher discount and more exploration.
    # It comes first because the judge sees the detour's gain only from the few starts that need it.
    Candidate(
        "ppo-far",
        "ppo",
        200,
        f"{BOLD} --discount 0.998 --episode-steps 48 --exploration 1 --final-exploration 0.4",
    ),
    Candidate("ppo-bold", "ppo", 280, BOLD),
    # It may go much further from the logs, and in return must work in every mixture of the elites.
    Candidate(
        "ppo-wide",
        "ppo",
        280,
        f"{BOLD} {WIDE} --disagreement-penalty 0.4 --model-spread 1 --noise 1",
    ),
)


def has_loops(build: Build) -> bool:
    """Return whether PID loops can control the plant, so that offset-free candidates suit it."""
    readings = dict(build.channels.loops)
    return bool(readings) and any(m.gain and m.reading in readings for m in build.process_models)


def first_round(build: Build) -> list[Candidate]:
    """List one candidate of each kind that suits the build, the most reliable first."""
    data = build.data
    listed: Sequence[Candidate] = WITH_ENDS if data.terminations.any() else WITHOUT_ENDS
    is_small = len(data.channels.measured) <= SMALL_PLANT
    if data.channels.loops and build.model_doubt:
        return []  # A loop that was tuned in such a model can be unstable on the plant.
    clones_people = build.holds_demonstrations and data.holds_past(1)
    if clones_people and build.model_doubt:
        return [BC]  # Only a candidate that is shown to beat the logs could replace it.
    if has_loops(build):
        # Integral action would drive a loop to its set point through a limit on another reading.
        conflicts = {*data.channels.kept} - {*data.channels.setpoints}
        return [PID, PID_WITH_NETWORK, GENTLE_PID, *([CAREFUL_BPTT, BPTT] if conflicts else [])]
    if build.world.residuals is not None and (data.channels.exogenous or not is_small):
        listed = (CAREFUL_BPTT, BPTT, *listed)
    elif is_small:  # Its reward is harder to learn.
        listed = (*listed[:2], CAREFUL_BPTT, *listed[2:])
    if data.discrete:
        listed = [candidate for candidate in listed if candidate.agent in ("ppo", "iql")]
    return [BC, *listed] if clones_people else [*listed]
