"""The judge: model-based off-policy evaluation, in a world model that no policy trains in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lease_envs.base.devices import CPU
from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features
from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.dynamics.changed_plants import PlantChanges
from lease_envs.dynamics.ensemble import Dynamics, held_out_episodes
from lease_envs.dynamics.termination import Classifier
from lease_envs.dynamics.termination_training import fit_ends
from lease_envs.dynamics.training import fit_dynamics
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.estimates import Estimate, Estimates, ExampleRollout
from lease_envs.evaluation.interval import (
    GainInterval,
    ModelError,
    RewardUncertainty,
    sampling_error,
)
from lease_envs.evaluation.measures import Measure, measures, standard_error
from lease_envs.evaluation.robustness import ChangedResult, Family
from lease_envs.evaluation.rollouts import (
    Episodes,
    calibrate,
    imagine,
    judged_length,
    logged_episodes,
    unbound,
    valuations,
)
from lease_envs.evaluation.validation import TOLERANCE, validate
from lease_envs.evaluation.verdict import Evidence, Obstacle
from lease_envs.policies.cloning import Imitator, fit_imitator
from lease_envs.policies.familiarity import Coverage
from lease_envs.settings import DynamicsSettings, Settings

EPISODES = 32
"""The number of rollouts of each policy, in each member of the judge's ensemble."""
MAX_UNFAMILIAR = 0.3
"""An estimate is not trusted if more than this share of its steps is out of distribution."""
RISK = 0.1
"""Where episodes terminate, a policy must gain this share of a return to replace the clone."""
MAX_PROBES = 4096

MEMBERS = 3
PLANT_MEMBERS = 6
"""A plant's members are small, and are of two kinds."""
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
    family: Family | None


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
    logs_problem: str = ""
    """Why no model of these logs can be trusted, such as an actuator that is not excited."""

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
        if self.world.residuals is not None:  # Members then differ by nothing but their model.
            starts = np.tile(starts[:EPISODES], self.world.dynamics.size)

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
        passed, validation = validate(
            self.world,
            self._data,
            self.held_out,
            logs,
            lambda: imitate(np.resize(self.held_out, self._count), True),
            self.length,
        )
        if self.logs_problem:
            passed, validation = False, self.logs_problem

        def roll_out(act: Act, episodes: np.ndarray, changes: PlantChanges) -> Episodes:
            return self.episodes("present", act, episodes, seed, device, changes)

        own_logs = logged_episodes(self._data, self.world, starts, self.length)
        baseline = _Baseline(
            episodes=starts,
            own_logs=own_logs,
            logs=logs,
            model_error=self._model_error(lambda: imitate(starts, True), own_logs),
            family=Family.of(self.world, self._data, everyone, roll_out),
            model_problem="" if passed else validation,
        )
        clone = self._estimate(imitate(starts, False), baseline)
        of_logs = self._of_logs(logs)

        def judge(policies: Mapping[str, Act]) -> Estimates:
            estimates = Estimates()
            for name, policy in policies.items():
                imagined = self.episodes(name, policy, starts, seed, device)
                changed = self._on_changed_plants(policy, baseline.family)
                estimates[name] = self._estimate(imagined, baseline, changed)
            estimates.clone = clone
            estimates.logs = of_logs
            estimates.model_problem = baseline.model_problem
            estimates.check = f"{self.reward_doubt} {validation}".strip()
            return estimates

        return judge

    def episodes(
        self,
        name: str,
        policy: Act,
        starts: np.ndarray,
        seed: int,
        device: torch.device = CPU,
        changes: PlantChanges | None = None,
    ) -> Episodes:
        """Roll a policy out from the starts of the logged episodes `starts`, an equal share in each
        member."""
        getattr(policy, "reset", lambda: None)()
        world = replace(self.world, fixed_elites=True)
        act = self._guarded(name, policy)
        options: dict[str, Any] = {"length": self.length, "seed": seed, "device": device}
        return imagine(world, self._data, starts, act, changes=changes, **options)

    def _on_changed_plants(self, policy: Act, family: Family | None) -> list[ChangedResult]:
        if family is None:
            return []
        logged = logged_episodes(self._data, self.world, family.episodes, self.length)
        return family.results(policy, logged.returns)

    def _model_error(self, imitate: Callable[[], Episodes], logs: Episodes) -> ModelError:
        """A model that replays its residuals reproduces the logs, so it has no bias on them."""
        replays = self.world.residuals is not None
        bias = 0.0 if replays else abs(float(imitate().returns.mean() - logs.returns.mean()))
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
        return measures(self._data.channels, episodes, self.world.ends.reason)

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

    def _estimate(
        self, episodes: Episodes, baseline: _Baseline, changed: Sequence[ChangedResult] = ()
    ) -> Estimate:
        assert episodes.probes is not None and self.reward_uncertainty is not None
        probes = episodes.probes[spread(len(episodes.probes), MAX_PROBES)]
        length = float(episodes.lengths.mean())
        by_member = (self.world.dynamics.size, EPISODES)
        valued = self._valuations(episodes).reshape(-1, *by_member)
        sample_gains = length * self.reward_uncertainty.gains(probes)
        gains = valued - self._valuations(baseline.own_logs).reshape(valued.shape)
        assert episodes.extremes is not None
        beyond = self.reward_uncertainty.goes_beyond(episodes.extremes).reshape(by_member)
        on_unlike_steps = length * self.reward_uncertainty.unlabelled_gain(probes)
        interval = GainInterval(
            gains=gains,
            starts=baseline.episodes.reshape(by_member),
            sample_gains=sample_gains,
            model_error=baseline.model_error,
            extra_length=length - float(baseline.own_logs.lengths.mean()),
            unlabelled_gain=max(on_unlike_steps, float((gains * beyond).mean())),
        )
        obstacle = interval.obstacle
        missed_goals = baseline.own_logs.succeeded.astype(float) - episodes.succeeded
        if missed_goals.mean() > 2 * standard_error(missed_goals):
            obstacle = Obstacle.GOAL
        elif gains.mean() > 0 and any(result.is_worse for result in changed):
            obstacle = Obstacle.FRAGILE
        unfamiliar = self._unfamiliar(probes)
        problem = baseline.model_problem
        if not problem and unfamiliar > MAX_UNFAMILIAR:
            problem = f"{unfamiliar:.0%} of its steps lie outside the data."
        evidence = Evidence(
            gain_sign=interval.sign,
            obstacle=obstacle,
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
            gain=interval.ends,
            extrapolates=interval.extrapolates,
            changed=[*changed],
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
                raise LeaseError(
                    f"The policy {name!r} failed: {error} {remedy} An agent from the guided env "
                    "takes standardised observations, so pass that agent itself."
                ) from error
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


def judge_settings(settings: Settings, channels: Channels) -> Settings:
    """Return the judge's settings: the default training, at the sizes of the build's own model."""
    own = settings.dynamics
    usual = DynamicsSettings()
    assert own.dynamics_steps
    members = PLANT_MEMBERS if channels.is_plant else MEMBERS
    dynamics = replace(
        usual,
        dynamics_members=members,
        dynamics_elites=members,
        dynamics_depth=own.dynamics_depth,
        dynamics_width=own.dynamics_width,
        dynamics_batch_size=own.dynamics_batch_size,
        dynamics_steps=min(own.dynamics_steps, MAX_STEPS),
        dynamics_learning_rate=max(own.dynamics_learning_rate, usual.dynamics_learning_rate),
        termination_steps=own.termination_steps,
    )
    seed = 2**32 + settings.seed  # No build can have this seed.
    return replace(settings, seed=seed, dynamics=dynamics)


def evaluation_ensemble_plan(settings: Settings, channels: Channels) -> tuple[int, int] | None:
    """Return the size and the seed of the judge's ensemble, if it can train in the build's own
    pass."""
    judges = judge_settings(settings, channels)
    members = judges.dynamics.dynamics_elites
    alike = replace(settings.dynamics, dynamics_members=members, dynamics_elites=members)
    return (members, judges.seed) if alike == judges.dynamics else None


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
    members = evaluation_ensemble or (
        fit_dynamics(data, settings.dynamics, settings.seed, device, mixed=True).dynamics
    )
    world = world.with_dynamics(members, data)
    if isinstance(world.ends.rule, Classifier):
        world = replace(
            world, ends=fit_ends(data, world, settings.dynamics.termination_steps, rng)[0]
        )
    held_out = held_out_episodes(data, settings.stream("dynamics"))
    assert settings.refining.cloning_steps
    imitator = fit_imitator(data, 2 * settings.refining.cloning_steps, rng, device)
    length = judged_length(data, world.ends.longest)
    if world.residuals is None:
        scale = calibrate(
            replace(world, fixed_elites=True),
            imitator,
            np.setdiff1d(np.arange(len(data.episode_ends)), held_out),
            length=length,
            by="returns",
            rng=rng,
            device=device,
        )
        world = replace(world, dynamics=replace(members, noise_scale=np.array([scale], "f")))
    return Judge(
        world=world,
        imitator=imitator,
        held_out=rng.permutation(held_out)[:MAX_HELD_OUT],
        length=length,
    )
