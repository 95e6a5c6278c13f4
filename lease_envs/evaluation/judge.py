"""The judge: model-based off-policy evaluation, in a world model that no policy trains in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from lease_envs.base.devices import CPU
from lease_envs.base.errors import LeaseError
from lease_envs.data.features import Features
from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.dynamics.ensemble import Dynamics, held_out_episodes
from lease_envs.dynamics.termination import Classifier
from lease_envs.dynamics.termination_training import fit_ends
from lease_envs.dynamics.training import fit_dynamics
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.estimates import Estimate, Estimates, ExampleRollout
from lease_envs.evaluation.margins import (
    GainInterval,
    ModelError,
    RewardUncertainty,
    reward_margin,
    sampling_error,
)
from lease_envs.evaluation.measures import Measure, measures, standard_error
from lease_envs.evaluation.rollouts import (
    Episodes,
    calibrate,
    imagine,
    judged_length,
    logged_episodes,
    unbound,
    valuations,
)
from lease_envs.evaluation.verdict import Evidence
from lease_envs.policies.cloning import Imitator, fit_imitator
from lease_envs.policies.familiarity import Coverage
from lease_envs.settings import DynamicsSettings, Settings

EPISODES = 32
"""The number of rollouts of each policy, in each member of the judge's ensemble."""
MAX_UNFAMILIAR = 0.3
"""An estimate is not trusted if more than this share of its steps is out of distribution."""
TOLERANCE = 0.15
"""The judge's validation allows this relative error in return and length, beyond sampling error."""
RISK = 0.1
"""Where episodes terminate, a policy must gain this share of a return to replace the clone."""
MIN_HELD_OUT = 2
MAX_PROBES = 4096

MEMBERS = 3
MAX_STEPS = 3000
MAX_HELD_OUT = 48


@dataclass(frozen=True)
class _Baseline:
    """What every policy is compared with."""

    episodes: np.ndarray
    """[members x EPISODES]: the logged episodes that the rollouts start from."""
    own_logs: Episodes
    """Those episodes as they were logged."""
    logs: Episodes
    model_error: ModelError
    model_problem: str
    """Why the model failed its validation. Empty if it passed."""


@dataclass(frozen=True, kw_only=True)
class Judge:
    """A second world model, and the held-out episodes on which it is validated.

    Each policy is rolled out separately, from the same starts and with the same noise. So an
    estimate does not depend on which other policies are evaluated, or in which order.
    """

    world: WorldModel
    imitator: Imitator
    held_out: np.ndarray
    length: int
    """The maximum length of a rollout."""
    reward_uncertainty: RewardUncertainty | None = None
    """It is needed for estimates, and is not stored with the trained judge."""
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
        """Evaluate functions of the env's observations. A policy's `reset` is called if it has
        one."""
        return self.evaluator(seed, device)(policies)

    def evaluator(
        self, seed: int, device: torch.device
    ) -> Callable[[Mapping[str, Act]], Estimates]:
        """Validate the model and roll out the baseline once, and return a function that
        evaluates."""
        everyone = np.random.default_rng(seed).permutation(len(self._data.episode_ends))[:500]
        starts = np.resize(everyone, self._count)

        def imitate(episodes: np.ndarray, noisy: bool) -> Episodes:
            rng = np.random.default_rng(seed) if noisy else None
            return imagine(
                replace(unbound(self.world, self._data), fixed_elites=True),
                self._data,
                episodes,
                lambda observations: self.imitator(observations, episodes, rng),
                length=self.length,
                seed=seed,
                device=device,
            )

        logs = logged_episodes(self._data, self.world, everyone, self.length)
        passed = False
        validation = (
            f"The judge cannot be validated on only {len(self._data.episode_ends)} episodes of "
            f"{len(self._data):,} steps in all. Log more."
        )
        if len(self.held_out) >= MIN_HELD_OUT:
            passed, validation = self._validate(
                imitate(np.resize(self.held_out, self._count), True), logs
            )

        own_logs = logged_episodes(self._data, self.world, starts, self.length)
        baseline = _Baseline(
            episodes=starts,
            own_logs=own_logs,
            logs=logs,
            model_error=self._model_error(imitate(starts, True), own_logs),
            model_problem="" if passed else validation,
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
            estimates.check = f"{self.reward_doubt} {validation}".strip()
            return estimates

        return judge

    def episodes(
        self, name: str, policy: Act, starts: np.ndarray, seed: int, device: torch.device = CPU
    ) -> Episodes:
        """Roll a policy out from the starts of the logged episodes `starts`, a third in each
        member."""
        getattr(policy, "reset", lambda: None)()
        world = replace(self.world, fixed_elites=True)
        act = self._guarded(name, policy)
        return imagine(world, self._data, starts, act, length=self.length, seed=seed, device=device)

    def _model_error(self, imitated: Episodes, logs: Episodes) -> ModelError:
        bias = abs(float(imitated.returns.mean() - logs.returns.mean()))
        if self.world.ends.reason == "none":
            return ModelError(bias=bias)
        step_values: tuple[float, ...] = (1.0, -1.0)
        if self.world.ends.reason != "unknown":
            steps = self._data.inputs(self._data.spread_rows(2000))
            step_values = (float(self.world.reward.of(steps).mean()),)
        length = float(logs.lengths.mean())
        risk = RISK * length * abs(step_values[0])
        return ModelError(
            bias=bias,
            length_error=TOLERANCE * length,
            step_values=step_values,
            termination_risk=risk,
        )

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
        assert episodes.probes is not None and self.reward_uncertainty is not None
        probes = episodes.probes[spread(len(episodes.probes), MAX_PROBES)]
        length = float(episodes.lengths.mean())
        by_member = (self.world.dynamics.size, EPISODES)
        valued = self._valuations(episodes).reshape(-1, *by_member)
        sample_gains = length * self.reward_uncertainty.gains(probes)
        interval = GainInterval(
            gains=valued - self._valuations(baseline.own_logs).reshape(valued.shape),
            starts=baseline.episodes,
            model_error=baseline.model_error,
            extra_length=length - float(baseline.own_logs.lengths.mean()),
            reward_margin=reward_margin(sample_gains),
            unlabelled_gain=length * self.reward_uncertainty.unlabelled_gain(probes),
        )
        unfamiliar = self._unfamiliar(probes)
        problem = baseline.model_problem
        if not problem and unfamiliar > MAX_UNFAMILIAR:
            problem = f"{unfamiliar:.0%} of its steps lie outside the data."
        evidence = Evidence(
            gain_sign=interval.sign,
            largest_margin=interval.largest_margin,
            estimate_problem=problem,
            reward_problem=self.reward_doubt,
        )
        value = float(episodes.returns.mean())
        error = sampling_error(episodes.returns.reshape(by_member))
        half_width = 2 * error + baseline.model_error.bias
        return Estimate(
            value=value,
            low=value - half_width,
            high=value + half_width,
            length=length,
            unfamiliar=unfamiliar,
            evidence=evidence,
            error=error,
            model_error=baseline.model_error,
            measures=self._measures(episodes),
            imagined=_cases(episodes, baseline),
            returns=valued,
            sample_gains=sample_gains,
        )

    def _unfamiliar(self, probes: np.ndarray) -> float:
        channels = self._data.channels
        features = Features.of_readings(channels)(probes[:, : len(channels.readings)])
        return float((Coverage.of(self._data).familiarity(features) < 0.5).mean())

    def _guarded(self, name: str, policy: Act) -> Act:
        """Wrap a user's policy, so that an exception or a bad output becomes a clear error."""
        data = self._data
        size = len(data.action_low)
        takes = f"whole numbers [N] below {size}" if data.discrete else f"actions [N, {size}]"
        remedy = f"It must map observations [N, {len(data.channels.readings)}] to {takes}."
        if data.has_past:
            remedy += (
                " If it takes the env's observations, which also hold the recent past, pass "
                "lease_envs.Remembering(policy, build.channels)."
            )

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

    def _validate(self, imitated: Episodes, logs: Episodes) -> tuple[bool, str]:
        """Test whether the logging policy's rollouts match the held-out episodes' returns and
        lengths."""
        if not self._beats_no_change():
            return False, (
                "The judge failed its validation: its model is no better than guessing that "
                "nothing changes."
            )
        count = len(self.held_out)
        known = logged_episodes(self._data, self.world, self.held_out, self.length)
        passed = True
        comparisons = []
        for what in ("return", "length"):
            found, real, everyone = (getattr(e, f"{what}s") for e in (imitated, known, logs))
            errors = real - [found[index::count].mean() for index in range(count)]
            # A centred reward's returns are near 0, so its scale is that of a reward of 1 a step.
            centred = logs.lengths.mean() * (self.world.ends.reason == "unknown")
            scale = max(abs(everyone).mean(), everyone.std(), centred)
            passed &= abs(errors.mean()) <= TOLERANCE * scale + 2 * standard_error(errors)
            predicted = real.mean() - errors.mean()
            comparisons.append(
                f"predicted {what} {predicted:,.0f}, logged {what} {real.mean():,.0f}"
            )
        return passed, (
            f"The judge {'passed' if passed else 'failed'} its validation on {count} held-out "
            f"episodes: {'; '.join(comparisons)}."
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


def _cases(episodes: Episodes, baseline: _Baseline) -> list[ExampleRollout]:
    ranked = np.argsort(episodes.returns - baseline.own_logs.returns)
    rows = {"typical": ranked[len(ranked) // 2], "best": ranked[-1], "worst": ranked[0]}
    return [
        ExampleRollout(
            observations=episodes.observations[row, episodes.steps[row]],
            actions=episodes.actions[row, episodes.steps[row]],
            logged_episode=int(baseline.episodes[row]),
            logged_length=int(baseline.own_logs.steps[row].sum()),
            case=case,
        )
        for case, row in rows.items()
    ]


def judge_settings(settings: Settings) -> Settings:
    """Return the judge's settings: the default training, at the sizes of the build's own model."""
    own = settings.dynamics
    usual = DynamicsSettings()
    assert own.dynamics_steps
    dynamics = replace(
        usual,
        dynamics_members=MEMBERS,
        dynamics_elites=MEMBERS,
        dynamics_depth=own.dynamics_depth,
        dynamics_width=own.dynamics_width,
        dynamics_unroll=own.dynamics_unroll,
        dynamics_batch_size=own.dynamics_batch_size,
        dynamics_steps=min(own.dynamics_steps, MAX_STEPS),
        dynamics_learning_rate=max(own.dynamics_learning_rate, usual.dynamics_learning_rate),
        termination_steps=own.termination_steps,
    )
    seed = 2**32 + settings.seed  # No build can have this seed.
    return replace(settings, seed=seed, dynamics=dynamics)


def evaluation_ensemble_plan(settings: Settings) -> tuple[int, int] | None:
    """Return the size and the seed of the judge's ensemble, if it can train in the build's own
    pass."""
    judges = judge_settings(settings)
    alike = replace(settings.dynamics, dynamics_members=MEMBERS, dynamics_elites=MEMBERS)
    return (MEMBERS, judges.seed) if alike == judges.dynamics else None


def fit_judge(
    data: Transitions,
    world: WorldModel,
    settings: Settings,
    device: torch.device,
    evaluation_ensemble: Dynamics | None = None,
) -> Judge:
    """Train a judge, from other initial weights and another split than the env's model.

    `world` gives the reward and the task's termination rule, and `settings` come from
    `judge_settings`. `evaluation_ensemble` is used as its transition model, if the build has
    trained one.
    """
    rng = settings.stream("judge")
    members = (
        evaluation_ensemble or fit_dynamics(data, settings.dynamics, settings.seed, device).dynamics
    )
    world = replace(world, dynamics=members)
    if isinstance(world.ends.rule, Classifier):
        world = replace(
            world, ends=fit_ends(data, world, settings.dynamics.termination_steps, rng)[0]
        )
    held_out = held_out_episodes(data, settings.stream("dynamics"))
    assert settings.refining.cloning_steps
    imitator = fit_imitator(data, 2 * settings.refining.cloning_steps, rng, device)
    length = judged_length(data, world.ends.longest)
    scale = calibrate(
        replace(world, fixed_elites=True),
        imitator,
        np.setdiff1d(np.arange(len(data.episode_ends)), held_out),
        length=length,
        by="returns",
        rng=rng,
        device=device,
    )
    dynamics = replace(world.dynamics, noise_scale=np.array([scale], np.float32))
    return Judge(
        world=replace(world, dynamics=dynamics),
        imitator=imitator,
        held_out=rng.permutation(held_out)[:MAX_HELD_OUT],
        length=length,
    )
