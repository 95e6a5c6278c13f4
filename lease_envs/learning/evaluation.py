"""Estimating a policy's learned return without a simulator, and how far to trust the estimate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Act, Transitions
from lease_envs.learning.cloning import Imitator
from lease_envs.learning.coverage import Coverage
from lease_envs.learning.devices import CPU
from lease_envs.learning.episodes import Episodes, imagine, logged_episodes
from lease_envs.learning.world import WorldModel

BETTER, WORSE, UNKNOWN = "better than the logs", "worse than the logs", "cannot tell"
EPISODES = 32
"""For each policy, in each of the judge's members."""
MAX_UNFAMILIAR = 0.3
"""The share of a policy's imagined steps that may lie outside the data."""
TOLERANCE = 0.15
"""By how much of a logged episode's return or length the judge may miss, beyond chance."""
MIN_HELD_OUT = 2
KEPT, CHECK_EVERY = 3, 10


class Imagined(NamedTuple):
    """One episode in the judge's model."""

    observations: np.ndarray
    actions: np.ndarray


@dataclass(frozen=True)
class Estimate:
    """Of an episode's mean return under the learned reward. It is never a real score."""

    value: float
    low: float
    high: float
    """`low` to `high` covers chance, the spread of the judge's members and its miss on the logs."""
    length: float
    unfamiliar: float
    """The share of steps outside the data, where the logs' own is 0.01."""
    trusted: bool
    verdict: str
    reason: str = ""
    error: float = 0.0
    """The standard error of `value` within the model."""
    imagined: list[Imagined] = field(default_factory=list, repr=False, compare=False)
    returns: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)), repr=False, compare=False)
    """[members, episodes]. Policies that were judged in one call share the episodes' starts."""

    def lead(self, other: "Estimate") -> float:
        """By how much this policy is above another of the same call, with a chance of 9 in 10.

        Episodes are compared in pairs, so what a start or a member gives to both cancels.
        """
        return self.value - other.value - 1.28 * _chance(self.returns - other.returns)

    def beats(self, other: "Estimate") -> bool:
        """Whether the judge supports this policy over another that it judged in the same call."""
        return self.trusted and self.lead(other) > 0

    def __str__(self) -> str:
        span = f"{self.value:,.1f} ({self.low:,.1f} to {self.high:,.1f})"
        return f"estimated learned return {span}: {self.verdict}. {self.reason}".strip()


class Estimates(dict[str, Estimate]):
    """By policy. `logs` is the logged episodes under the same reward, `clone` is their behaviour
    without its noise, and `check` says how the judge did on what is known."""

    logs: Estimate
    clone: Estimate
    check: str

    def __str__(self) -> str:
        rows = [("POLICY", "ESTIMATED RETURN", "INTERVAL", "STEPS", "OFF THE DATA", "VERDICT")]
        for name, e in [("(the logs)", self.logs), ("(their clone)", self.clone), *self.items()]:
            figures = f"{e.value:,.1f}", f"{e.low:,.1f} to {e.high:,.1f}", f"{e.length:.0f}"
            rows.append((name, *figures, f"{e.unfamiliar:.0%}", e.verdict))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        doubts = [f"{k}: {e.reason}" for k, e in self.items() if e.reason not in ("", self.check)]
        note = "These are estimates of the learned reward from a learned model, not real scores."
        return "\n".join([*lines, "", note, self.check, *doubts])


def _error(values: np.ndarray) -> float:
    """The standard error of their mean."""
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def _chance(returns: np.ndarray) -> float:
    """The standard error over episodes [members, episodes], or over members if that is more."""
    return max(_error(returns.ravel()), _error(returns.mean(axis=1)))


@dataclass(frozen=True)
class Judge:
    """A world model that no policy trains in, and the episodes that it was not trained on."""

    world: WorldModel
    imitator: Imitator
    held_out: np.ndarray
    horizon: int

    def __call__(
        self, policies: Mapping[str, Act], seed: int = 0, device: torch.device = CPU
    ) -> Estimates:
        data, rng = self.imitator.data, np.random.default_rng(seed)
        shape = (self.world.dynamics.size, len(policies) + 3, EPISODES)
        everyone = rng.permutation(len(data.episode_ends))[:500]
        # Every policy starts from the same states. The last one imitates the held-out episodes.
        episodes = np.resize(everyone, (shape[0], 1, EPISODES)).repeat(shape[1], axis=1)
        episodes[:, -1] = (
            np.resize(self.held_out, (shape[0], EPISODES)) if len(self.held_out) else 0
        )
        watcher = _Watcher(self, policies, episodes, rng)
        starts = data.observations[data.episode_starts[episodes.ravel()]]
        found = imagine(
            replace(self.world, fixed_elites=True), starts, watcher, self.horizon, rng, device
        )
        returns, lengths = (x.reshape(shape).swapaxes(0, 1) for x in (found.returns, found.lengths))

        logs = logged_episodes(data, self.world.reward, everyone, self.horizon)
        sound, check = self._check(Episodes(returns[-1].ravel(), lengths[-1].ravel()), logs)
        logged, logged_error = float(logs.returns.mean()), _error(logs.returns)
        miss = abs(float(returns[-2].mean()) - logged)

        def estimate(index: int) -> Estimate:
            value, unfamiliar = float(returns[index].mean()), watcher.unfamiliar(index)
            chance = _chance(returns[index])
            half = 2 * chance + miss
            margin = 2 * float(np.hypot(chance, logged_error)) + miss
            verdict = (
                BETTER if value > logged + margin else WORSE if value < logged - margin else UNKNOWN
            )
            reason = "" if sound else check
            if sound and unfamiliar > MAX_UNFAMILIAR:
                reason = f"{unfamiliar:.0%} of its steps lie outside the data."
            return Estimate(
                value, value - half, value + half, float(lengths[index].mean()), unfamiliar,
                not reason, UNKNOWN if reason else verdict, reason, chance,
                [*watcher.imagined(index, lengths[index])], returns[index],
            )  # fmt: skip

        estimates = Estimates({name: estimate(index) for index, name in enumerate(policies)})
        estimates.clone, estimates.check = estimate(len(policies)), check
        span = logged - 2 * logged_error, logged + 2 * logged_error
        estimates.logs = Estimate(logged, *span, float(logs.lengths.mean()), 0.01, True, "")
        return estimates

    def _check(self, imitated: Episodes, logs: Episodes) -> tuple[bool, str]:
        """Whether imitating the held-out episodes in the model gives their returns and lengths."""
        data, count = self.imitator.data, len(self.held_out)
        if count < MIN_HELD_OUT:
            return False, (
                f"The judge cannot check itself on {len(data.episode_ends)} logged episodes. Log "
                "more, or cut long runs into episodes."
            )
        known = logged_episodes(data, self.world.reward, self.held_out, self.horizon)
        sound, figures = True, []
        for what in ("returns", "lengths"):
            found, real, everyone = (getattr(e, what) for e in (imitated, known, logs))
            misses = real - [found[index::count].mean() for index in range(count)]
            scale = max(abs(everyone).mean(), everyone.std())
            sound &= abs(misses.mean()) <= TOLERANCE * scale + 2 * _error(misses)
            figures.append(f"{what} of {real.mean() - misses.mean():,.0f} for {real.mean():,.0f}")
        one_step, no_change = self._one_step_errors()
        if one_step >= no_change:
            return False, "The judge failed its check: its model predicts no better than no change."
        return sound, (
            f"The judge {'passed' if sound else 'failed'} its check: on {count} held-out episodes, "
            f"its model gave {' and '.join(figures)}."
        )

    def _one_step_errors(self) -> tuple[float, float]:
        data, dynamics = self.imitator.data, self.world.dynamics
        rows = np.concatenate(
            [np.arange(data.episode_starts[e], data.episode_ends[e]) for e in self.held_out]
        )
        rows = rows[data.has_next[rows]][:: len(rows) // 4096 + 1]
        change = data.next_observations[rows] - data.observations[rows]
        predicted = dynamics.advance(0, dynamics.gaussian(data.inputs(rows))[0])
        model, still = (
            np.square(x / dynamics.change_std).mean() for x in (predicted - change, change)
        )
        return float(model), float(still)


class _Watcher:
    """Acts for all policies, on rows laid out as [member, policy, episode], and notes their way.

    After the given policies come the logs' imitator without noise, and twice with it.
    """

    def __init__(
        self,
        judge: Judge,
        policies: Mapping[str, Act],
        episodes: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.judge, self.policies, self.episodes, self.rng = judge, policies, episodes, rng
        self.data: Transitions = judge.imitator.data
        self.coverage, self.counts = Coverage.of(self.data), np.zeros((2, episodes.shape[1]))
        self.steps: list[tuple[np.ndarray, np.ndarray]] = []

    def __call__(self, observations: np.ndarray, running: np.ndarray) -> np.ndarray:
        shape, names = self.episodes.shape, [*self.policies]
        observations, running = observations.reshape(*shape, -1), running.reshape(shape)
        actions = np.zeros((*shape, len(self.data.action_low)), np.float32)
        for index in np.flatnonzero(running.any(axis=(0, 2))):
            live = running[:, index]
            seen = observations[:, index][live]
            if len(self.steps) % CHECK_EVERY == CHECK_EVERY // 2:
                mean, std = self.data.observation_moments
                outside = self.coverage.familiarity((seen - mean) / std) < 0.5
                self.counts[:, index] += outside.sum(), len(seen)
            if index < len(names):
                actions[:, index][live] = self._ask(names[index], seen)
            else:
                rng = self.rng if index > len(names) else None
                actions[:, index][live] = self.judge.imitator(
                    seen, self.episodes[:, index][live], rng
                )
        self.steps.append((observations[:KEPT, :, 0].copy(), actions[:KEPT, :, 0].copy()))
        return actions.reshape(-1, actions.shape[-1])

    def _ask(self, name: str, observations: np.ndarray) -> np.ndarray:
        data, (count, width) = self.data, observations.shape
        size = len(data.action_low)
        takes = f"whole numbers [N] below {size}" if data.discrete else f"actions [N, {size}]"
        remedy = f"It must map observations [N, {width}] to {takes}."
        try:
            given = self.policies[name](observations)
            actions = (
                self.judge.world.as_vectors(given)
                if data.discrete
                else np.asarray(given, np.float32)
            )
        except Exception as error:  # The user's policy can raise anything.
            raise LeaseError(f"The policy {name!r} failed: {error} {remedy}") from error
        if actions.shape != (count, size) or (data.discrete and np.ndim(given) != 1):
            raise LeaseError(
                f"The policy {name!r} returned shape {np.shape(given)} for {count} observations. "
                f"{remedy}"
            )
        if not np.isfinite(actions).all():
            raise LeaseError(f"The policy {name!r} returned NaN or infinity. Check its weights.")
        return actions.clip(data.action_low, data.action_high)

    def unfamiliar(self, index: int) -> float:
        return float(self.counts[0, index] / max(self.counts[1, index], 1))

    def imagined(self, index: int, lengths: np.ndarray) -> Iterator[Imagined]:
        for member, length in enumerate(lengths[:KEPT, 0].astype(int)):
            columns = zip(*self.steps[:length], strict=True)
            yield Imagined(*(np.array([step[member, index] for step in c]) for c in columns))
