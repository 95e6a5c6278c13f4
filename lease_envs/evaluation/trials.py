"""A real trial: a new controller's logged episodes against the old logs, under the learned reward.

The transition model takes no part.
"""

import math
from dataclasses import dataclass

import numpy as np

from lease_envs.base.errors import warn
from lease_envs.base.text import aligned
from lease_envs.data.assembly.comparing import repeated_steps
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.measures import Measure, measure_table, measures, standard_error
from lease_envs.evaluation.rollouts import judged_length, logged_episodes, valuations
from lease_envs.evaluation.verdict import Evidence, Obstacle, Verdict, decide, interval_sign

LOGS_SPREAD_COUNTS = 4
"""A few episodes may agree by chance, so their variance is pooled with that of the logs, which
counts as this many episodes."""
MAX_EPISODES = 500
START_UP = 0.25
"""Episodes have a start-up phase if their early reward is this many standard deviations off the
mean."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The result of `trial`. Its figures are mean returns under the learned reward.

    Attributes:
        value: The mean return of the trial's episodes.
        logs: That of the build's logs.
        low: The lower end of the 95% interval of `value` minus `logs`.
        high: Its upper end.
        episodes: The number of episodes in the trial.
        steps: At most this many steps of each episode count.
        verdict: How the controller compares with the logs.
        more: About how many more episodes would settle it, or None if no number would.
        reason: Why the comparison is not to be trusted. Empty if it is.
        measures: The trial's figures in the user's units, by title.
        logged_measures: The same for the logs.
        taken_over: The share of the trial's steps that `--where` leaves out. Operators had taken
            over there, so each counts with the worst reward that was seen.
    """

    value: float
    logs: float
    low: float
    high: float
    episodes: int
    steps: int
    verdict: Verdict
    more: int | None
    reason: str
    measures: dict[str, Measure]
    logged_measures: dict[str, Measure]
    taken_over: float

    def __str__(self) -> str:
        rows = [
            ("EPISODES", "LEARNED RETURN"),
            ("(the logs)", f"{self.logs:,.1f}"),
            (f"the trial's {self.episodes}", f"{self.value:,.1f}"),
        ]
        table = measure_table({"(the logs)": self.logged_measures, "the trial": self.measures})
        gain = f"{self.value - self.logs:,.1f} ({self.low:,.1f} to {self.high:,.1f})"
        outcome = f"Real episodes, up to {self.steps:,} steps of each. Gain {gain}: {self.verdict}."
        takeovers = (
            f"--where leaves out {self.taken_over:.1%} of the trial's steps. They are taken as "
            "takeovers by operators, and count with the worst reward that was seen."
        )
        notes = [takeovers] if self.taken_over else []
        return "\n".join([*aligned(rows), "", *table, *notes, outcome, self._advice]).strip()

    @property
    def _advice(self) -> str:
        if self.reason or self.verdict is not Verdict.CANNOT_TELL:
            return self.reason
        if self.more is None:
            return "No number of further episodes would settle a difference as small as this."
        return f"About {self.more:,} more episode{'s' * (self.more > 1)} would settle it."


def _start_up(logs: Transitions, world: WorldModel) -> bool:
    rows = logs.spread_rows(20_000)
    rewards = world.logged_rewards(logs, rows)
    episodes = logs.episode_of_row[rows]
    early = rows - logs.episode_starts[episodes] < logs.episode_lengths[episodes] / 10
    return bool(abs(rewards[early].mean() - rewards.mean()) > START_UP * rewards.std())


def _in_episodes(
    tried: Transitions, logs: Transitions, world: WorldModel, length: int
) -> Transitions:
    """Cut a long run into episodes, unless the pieces would lack the logs' start-up phase."""
    if tried.episode_lengths.max() < 2 * length or logs.terminations.any():
        return tried
    if _start_up(logs, world):
        return tried
    pieces = tried.cut(length)
    return pieces.only((pieces.episode_lengths >= length / 2)[pieces.episode_of_row])


def _compare_means(new: np.ndarray, old: np.ndarray) -> tuple[float, float, int | None]:
    """Return the gain, its interval's half width, and how many more episodes would exclude 0."""
    own = np.square(new - new.mean()).sum()
    variance = (own + LOGS_SPREAD_COUNTS * old.var()) / (len(new) - 1 + LOGS_SPREAD_COUNTS)
    gain = float(new.mean() - old.mean())
    half_width = 2 * math.sqrt(variance / len(new) + standard_error(old) ** 2)
    room = (gain / 2) ** 2 - standard_error(old) ** 2
    more = max(math.ceil(variance / room) - len(new), 1) if room > 0 else None
    return gain, half_width, 0 if abs(gain) > half_width else more


def compare_trial(logs: Transitions, tried: Transitions, world: WorldModel, doubt: str) -> Trial:
    """Compare two sets of logs that have the build's history. `doubt` is any problem of the
    reward."""
    repeated = repeated_steps(logs, tried)
    is_old = repeated.all() if tried.taken_over is None else repeated[~tried.taken_over].all()
    if repeated.any() and not is_old:
        warn(f"{repeated.sum():,} of the trial's steps are in the build's logs, and are left out.")
        tried = tried.only(~_with_takeovers_between(repeated, tried))
    taken_over = 0.0 if tried.taken_over is None else float(tried.taken_over.mean())
    worst = min(world.logged_rewards(d, d.spread_rows(100_000)).min() for d in (logs, tried))
    length = judged_length(logs, world.ends.longest)
    tried = _in_episodes(tried, logs, world, length)
    length = judged_length(tried, length)
    old, new = (
        logged_episodes(data, world, _some(len(data.episode_ends)), length, float(worst))
        for data in (logs, tried)
    )
    valued = (valuations(episodes, world, logs, length) for episodes in (new, old))
    gains, half_widths, mores = zip(*map(_compare_means, *valued), strict=True)
    low = min(np.subtract(gains, half_widths))
    high = max(np.add(gains, half_widths))
    problem = ""
    if is_old:
        problem = "These steps are the build's own logs. Pass logs that it has not learned from."
    elif min(gains) < 0 < max(gains):
        problem = Obstacle.ENDS.value
    elif len(old.returns) < 2:
        problem = "One logged episode cannot show how much episodes vary. Log more."
    evidence = Evidence(
        gain_sign=interval_sign(low, high), estimate_problem=problem, reward_problem=doubt
    )
    reason = doubt or problem
    return Trial(
        value=float(new.returns.mean()),
        logs=float(old.returns.mean()),
        low=float(low),
        high=float(high),
        episodes=len(new.returns),
        steps=length,
        verdict=decide(evidence).verdict,
        more=None if reason or None in mores else max(mores),
        reason=reason,
        measures=measures(logs.channels, new, world.ends.reason),
        logged_measures=measures(logs.channels, old, world.ends.reason),
        taken_over=taken_over,
    )


def _with_takeovers_between(repeated: np.ndarray, tried: Transitions) -> np.ndarray:
    """Add to the build's own steps [N] those that --where left out of its logs before one of
    them."""
    if tried.taken_over is None:
        return repeated
    rows = np.arange(len(tried))
    return repeated | (tried.taken_over & (rows < rows[repeated].max()))


def _some(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:MAX_EPISODES]
