"""Estimating a policy's learned return without a simulator, and how far to trust the estimate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from lease_envs.base.errors import LeaseError
from lease_envs.data.features import Features
from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.learning.devices import CPU
from lease_envs.learning.judging.episodes import Episodes, imagine, logged_episodes, valuations
from lease_envs.learning.judging.estimates import (
    UNKNOWN,
    Allowance,
    Estimate,
    Estimates,
    Imagined,
    chance,
    disputed,
)
from lease_envs.learning.judging.hurdles import Hurdles
from lease_envs.learning.judging.measures import Measure, measures, standard_error
from lease_envs.learning.judging.rivals import Rivals
from lease_envs.learning.policies.cloning import Imitator
from lease_envs.learning.policies.coverage import Coverage
from lease_envs.learning.world.model import WorldModel

EPISODES = 32
"""For each policy, in each of the judge's members."""
MAX_UNFAMILIAR = 0.3
"""The share of a policy's imagined steps that may lie outside the data."""
TOLERANCE = 0.15
"""By how much of a logged episode's return or length the judge may miss, beyond chance."""
RISK = 0.1
"""Where episodes terminate, the share of a return that a policy must gain to replace the clone."""
MIN_HELD_OUT = 2
MAX_PROBES = 4096


@dataclass(frozen=True)
class _Baseline:
    """What every policy of one call is held against."""

    episodes: np.ndarray
    """[members x EPISODES]: the logged episodes whose starts are taken."""
    own_logs: Episodes
    """Those episodes themselves."""
    logs: Episodes
    allowance: Allowance
    doubt: str
    """Why no estimate is to be trusted."""
    sound: bool
    """Whether the model passed its check."""


@dataclass(frozen=True, kw_only=True)
class Judge:
    """A world model that no policy trains in, and the episodes that it was not trained on.

    Each policy runs alone, from the same starts and with the same noise. So neither the order nor
    the company of policies changes an estimate.
    """

    world: WorldModel
    imitator: Imitator
    held_out: np.ndarray
    length: int
    """Of its episodes, at most."""
    rivals: Rivals | None = None
    """Estimates need them, and training does not."""
    reward_doubt: str = ""

    @property
    def _data(self) -> Transitions:
        return self.imitator.data

    @property
    def _count(self) -> int:
        return self.world.dynamics.size * EPISODES

    def __call__(
        self, policies: Mapping[str, Act], seed: int = 0, device: torch.device = CPU
    ) -> Estimates:
        """A policy maps the env's observations to actions. One with `reset` has it called."""
        return self.sitting(seed, device)(policies)

    def sitting(self, seed: int, device: torch.device) -> Callable[[Mapping[str, Act]], Estimates]:
        """A judge of any number of calls, which checks itself and imagines the logs only once."""
        everyone = np.random.default_rng(seed).permutation(len(self._data.episode_ends))[:500]
        starts = np.resize(everyone, self._count)

        def run(act: Act, episodes: np.ndarray = starts) -> Episodes:
            world = replace(self.world, fixed_elites=True)
            return imagine(
                world, self._data, episodes, act, length=self.length, seed=seed, device=device
            )

        def imitate(episodes: np.ndarray, noisy: bool) -> Episodes:
            rng = np.random.default_rng(seed) if noisy else None
            return run(lambda observations: self.imitator(observations, episodes, rng), episodes)

        logs = logged_episodes(self._data, self.world, everyone, self.length)
        sound = False
        check = (
            f"The judge cannot check itself on {len(self._data.episode_ends)} logged episodes of "
            f"{len(self._data):,} steps in all. Log more."
        )
        if len(self.held_out) >= MIN_HELD_OUT:
            sound, check = self._check(imitate(np.resize(self.held_out, self._count), True), logs)
        check = f"{self.reward_doubt} {check}".strip()
        own_logs = logged_episodes(self._data, self.world, starts, self.length)
        baseline = _Baseline(
            episodes=starts,
            own_logs=own_logs,
            logs=logs,
            allowance=self._allowance(imitate(starts, True), own_logs),
            doubt="" if sound and not self.reward_doubt else check,
            sound=sound,
        )
        clone = self._estimate(imitate(starts, False), baseline)
        of_logs = self._of_logs(logs)

        def judge(policies: Mapping[str, Act]) -> Estimates:
            estimates = Estimates()
            for name, policy in policies.items():
                imagined = self.episodes(name, policy, starts, seed, device)
                estimates[name] = self._estimate(imagined, baseline)
            estimates.clone = clone
            estimates.logs = of_logs
            estimates.check = check
            return estimates

        return judge

    def episodes(
        self, name: str, policy: Act, starts: np.ndarray, seed: int, device: torch.device = CPU
    ) -> Episodes:
        """From the first states of the logged episodes `starts`, a third in each member."""
        getattr(policy, "reset", lambda: None)()
        world = replace(self.world, fixed_elites=True)
        act = self._checked(name, policy)
        return imagine(world, self._data, starts, act, length=self.length, seed=seed, device=device)

    def _allowance(self, imitated: Episodes, logs: Episodes) -> Allowance:
        miss = abs(float(imitated.returns.mean() - logs.returns.mean()))
        if self.world.ends.reason == "none":
            return Allowance(miss=miss)
        worths: tuple[float, ...] = (1.0, -1.0)
        if self.world.ends.reason != "unknown":
            steps = self._data.inputs(self._data.spread_rows(2000))
            worths = (float(self.world.reward.of(steps).mean()),)
        length = float(logs.lengths.mean())
        risk = RISK * length * abs(worths[0])
        return Allowance(miss=miss, steps=TOLERANCE * length, step_worths=worths, risk=risk)

    def _valuations(self, episodes: Episodes) -> np.ndarray:
        return valuations(episodes, self.world, self._data, self.length)

    def _measures(self, episodes: Episodes) -> dict[str, Measure]:
        return measures(
            self._data.channels, episodes, self.world.ends.reason in ("success", "both")
        )

    def _of_logs(self, logs: Episodes) -> Estimate:
        value = float(logs.returns.mean())
        half_width = 2 * standard_error(logs.returns)
        return Estimate(
            value=value,
            low=value - half_width,
            high=value + half_width,
            length=float(logs.lengths.mean()),
            unfamiliar=0.01,
            measures=self._measures(logs),
        )

    def _estimate(self, episodes: Episodes, baseline: _Baseline) -> Estimate:
        assert episodes.probes is not None and self.rivals is not None
        probes = episodes.probes[spread(len(episodes.probes), MAX_PROBES)]
        length = float(episodes.lengths.mean())
        by_member = (self.world.dynamics.size, EPISODES)
        valued = self._valuations(episodes).reshape(-1, *by_member)
        rivals = length * self.rivals.gains(probes)
        hurdles = Hurdles(
            gains=valued - self._valuations(baseline.own_logs).reshape(valued.shape),
            starts=baseline.episodes,
            allowance=baseline.allowance,
            longer_by=length - float(baseline.own_logs.lengths.mean()),
            disputed=disputed(rivals),
            unlabelled=length * self.rivals.unlabelled_gain(probes),
        )
        unfamiliar = self._unfamiliar(probes)
        reason = baseline.doubt
        if not reason and unfamiliar > MAX_UNFAMILIAR:
            reason = f"{unfamiliar:.0%} of its steps lie outside the data."
        value = float(episodes.returns.mean())
        error = chance(episodes.returns.reshape(by_member))
        half_width = 2 * error + baseline.allowance.miss
        return Estimate(
            value=value,
            low=value - half_width,
            high=value + half_width,
            length=length,
            unfamiliar=unfamiliar,
            verdict=UNKNOWN if reason else hurdles.verdict,
            reason=reason,
            obstacle="" if reason else hurdles.obstacle,
            model_trusted=baseline.sound and unfamiliar <= MAX_UNFAMILIAR,
            error=error,
            allowance=baseline.allowance,
            measures=self._measures(episodes),
            imagined=_cases(episodes, baseline),
            returns=valued,
            rivals=rivals,
        )

    def _unfamiliar(self, probes: np.ndarray) -> float:
        channels = self._data.channels
        features = Features.of_readings(channels)(probes[:, : len(channels.readings)])
        return float((Coverage.of(self._data).familiarity(features) < 0.5).mean())

    def _checked(self, name: str, policy: Act) -> Act:
        data = self._data
        size = len(data.action_low)
        takes = f"whole numbers [N] below {size}" if data.discrete else f"actions [N, {size}]"
        remedy = f"It must map observations [N, {len(data.channels.readings)}] to {takes}."

        def act(observations: np.ndarray) -> np.ndarray:
            try:
                given = policy(observations)
                actions = (
                    self.world.as_vectors(given) if data.discrete else np.asarray(given, np.float32)
                )
            except Exception as error:  # The user's policy can raise anything.
                raise LeaseError(f"The policy {name!r} failed: {error} {remedy}") from error
            if actions.shape != (len(observations), size) or (
                data.discrete and np.ndim(given) != 1
            ):
                raise LeaseError(
                    f"The policy {name!r} returned shape {np.shape(given)} for {len(observations)} "
                    f"observations. {remedy}"
                )
            if not np.isfinite(actions).all():
                raise LeaseError(
                    f"The policy {name!r} returned NaN or infinity. Check its weights."
                )
            return actions

        return act

    def _check(self, imitated: Episodes, logs: Episodes) -> tuple[bool, str]:
        """Whether imitating the held-out episodes in the model gives their returns and lengths."""
        if not self._beats_no_change():
            return False, "The judge failed its check: its model predicts no better than no change."
        count = len(self.held_out)
        known = logged_episodes(self._data, self.world, self.held_out, self.length)
        sound = True
        figures = []
        for what in ("returns", "lengths"):
            found, real, everyone = (getattr(e, what) for e in (imitated, known, logs))
            misses = real - [found[index::count].mean() for index in range(count)]
            # A centred reward's returns are near 0, so its scale is that of a reward of 1 a step.
            centred = logs.lengths.mean() * (self.world.ends.reason == "unknown")
            scale = max(abs(everyone).mean(), everyone.std(), centred)
            sound &= abs(misses.mean()) <= TOLERANCE * scale + 2 * standard_error(misses)
            figures.append(f"{what} of {real.mean() - misses.mean():,.0f} for {real.mean():,.0f}")
        return sound, (
            f"The judge {'passed' if sound else 'failed'} its check: on {count} held-out episodes, "
            f"its model gave {' and '.join(figures)}."
        )

    def _beats_no_change(self) -> bool:
        data = self._data
        dynamics = self.world.dynamics
        rows = np.flatnonzero(np.isin(data.episode_of_row, self.held_out) & data.has_next)
        rows = rows[:: len(rows) // 4096 + 1]
        change = self.world.stepper.memory.changes(
            data.observations[rows], data.next_observations[rows]
        )
        predicted = dynamics.raw(
            self.world.gaussian(data.observations[rows], data.actions[rows])[0]
        )
        model, still = (
            np.square(x / dynamics.change_std).mean() for x in (predicted - change, change)
        )
        return bool(model < still)


def _cases(episodes: Episodes, baseline: _Baseline) -> list[Imagined]:
    ranked = np.argsort(episodes.returns - baseline.own_logs.returns)
    rows = {"typical": ranked[len(ranked) // 2], "best": ranked[-1], "worst": ranked[0]}
    return [
        Imagined(
            observations=episodes.observations[row, episodes.steps[row]],
            actions=episodes.actions[row, episodes.steps[row]],
            logged_episode=int(baseline.episodes[row]),
            logged_length=int(baseline.own_logs.steps[row].sum()),
            case=case,
        )
        for case, row in rows.items()
    ]
