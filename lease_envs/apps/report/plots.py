"""The report's plots, each small enough for a phone.

They hold none of the user's text. Names stand beside them in the page, where the browser finds a
font for any script.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lease_envs.apps.report.runs import Run, Unit
from lease_envs.builds.build import Build
from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.rewards.refinement import PseudoLabels, select
from lease_envs.rewards.reward import Reward

POINTS = 25
ROWS = 200

BLUE, ORANGE, GREY = "#2b62b0", "#d6801f", "#9aa5b4"
COLOURS = (BLUE, ORANGE, "#2f9467", "#b5446e", "#7a5fc0", "#8a6a3f", "#2aa0b5", "#5b6878")
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 7),
    "font.size": 10,
    "legend.frameon": False,
    "svg.hashsalt": "lease",
}


@dataclass(frozen=True)
class Curve:
    """A partial dependence curve: the change in the reward when one input is set to each of
    `values`."""

    values: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    """The standard deviation over the reward's members."""
    choices: bool
    """Whether `values` number the discrete actions."""


def curve(reward: Reward, data: Transitions, column: int) -> Curve:
    """Compute a partial dependence curve. An input that is merely correlated with another stays
    flat."""
    features = reward.features or Features.plain(data.channels)
    inputs = features(data.inputs(data.spread_rows(ROWS)))
    actions = [place for place, feature in enumerate(features.listed) if feature.kind == "action"]
    choices = data.discrete and column in actions
    logged = features(data.inputs(data.spread_rows(10_000)))[:, column]
    if choices:
        values = np.arange(data.actions.shape[1])
    elif len(values := np.unique(logged)) > POINTS:
        values = np.linspace(np.quantile(logged, 0.01), np.quantile(logged, 0.99), POINTS)
    usual = reward.model.members(inputs).mean(axis=1)
    changes = []
    for value in values:
        if choices:
            inputs[:, actions] = values == value
        else:
            inputs[:, column] = value
        changes.append(reward.scale * (reward.model.members(inputs).mean(axis=1) - usual))
    return Curve(values, np.mean(changes, axis=1), np.std(changes, axis=1, ddof=1), choices)


def _figure(height: float = 2.9) -> tuple[Figure, Any]:
    figure = Figure((4.2, height), dpi=200, layout="constrained")
    axes = figure.subplots()
    axes.locator_params(nbins=5)
    return figure, axes


def address(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def effects(curves: Sequence[Curve]) -> list[Figure]:
    """Plot the curves on one scale, so that a weak input looks weak.

    The scale fits the curves and not their bands, since one wide band would flatten them all.
    """
    means = np.concatenate([[0], *(curve.mean for curve in curves)])
    room = 0.25 * (np.ptp(means) or 1)
    figures = []
    for curve in curves:
        band = curve.mean - 2 * curve.spread, curve.mean + 2 * curve.spread
        figure, axes = _figure(2.3)
        axes.axhline(0, color=GREY, linewidth=0.8)
        if curve.choices:
            axes.errorbar(curve.values, curve.mean, 2 * curve.spread, fmt="o", color=BLUE)
            axes.locator_params("x", integer=True)
        else:
            axes.fill_between(curve.values, *band, color=BLUE, alpha=0.2, linewidth=0)
            axes.plot(curve.values, curve.mean, color=BLUE)
        axes.set(ylabel="Change in reward a step", ylim=(means.min() - room, means.max() + room))
        figures.append(figure)
    return figures


def _unit(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)


def learned_against_true(build: Build, reward: Reward, true: np.ndarray) -> Figure:
    """Plot the learned reward against the true one, as in the paper's Fig. 4."""
    rows = build.data.spread_rows(500)
    figure, axes = _figure()
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    learned = reward.of(build.states.inputs(rows))
    axes.scatter(_unit(true[rows]), _unit(learned), 8, BLUE, alpha=0.5, rasterized=True)
    axes.set(xlabel="True reward", ylabel="Learned reward")
    return figure


def selection(build: Build) -> Figure | None:
    arrays = build.arrays("verdicts")
    if not arrays or not len(arrays["labels"]):
        return None
    pseudo = PseudoLabels(**arrays)
    limits = build.settings.selection
    kept = select(pseudo, limits, build.settings.refining.method)
    figure, axes = _figure()
    for mask, colour, word in ((~kept, GREY, "Rejected"), (kept, BLUE, "Selected")):
        points = pseudo.confidence[mask], pseudo.uncertainty[mask]
        axes.scatter(
            *points,
            5,
            colour,
            alpha=0.5,
            linewidths=0,
            rasterized=True,
            label=f"{word}: {mask.sum():,}",
        )
    axes.axvline(limits.min_confidence, color=ORANGE, linewidth=1)
    axes.axhline(limits.max_uncertainty, color=ORANGE, linewidth=1)
    axes.set(xlabel="Confidence", ylabel="Uncertainty")
    figure.legend(loc="outside upper center", ncols=2, markerscale=3)
    return figure


def step_response(changes: np.ndarray, largest: float, seconds: float | None) -> Figure:
    """Plot the median of `changes` [starts, steps + 1], and the band from 10% to 90%.

    The scale leaves room for the reading's `largest` change, so that a weak effect looks weak.
    """
    figure, axes = _figure(2.3)
    times = np.arange(changes.shape[1]) * (seconds or 1)
    low, middle, high = np.quantile(changes, [0.1, 0.5, 0.9], axis=0)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.fill_between(times, low, high, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(times, middle, color=BLUE)
    axes.update_datalim([(0, np.copysign(largest, middle[abs(middle).argmax()]))])
    axes.autoscale_view()
    axes.set(xlabel="Seconds" if seconds else "Steps", xlim=(0, times[-1]))
    return figure


def model_error(model: np.ndarray, still: np.ndarray) -> Figure:
    figure, axes = _figure()
    steps = np.arange(1, len(model) + 1)
    axes.plot(steps, model, ".-", color=BLUE, markersize=3, label="Model")
    axes.plot(steps, still, ".-", color=GREY, markersize=3, label="Guessing no change")
    axes.set(xlabel="Steps ahead", ylabel="Error, in standard deviations", ylim=0)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def learning_curves(runs: Sequence[Run], unit: Unit) -> Figure | None:
    """Plot each run's evaluations. Run i has colour i, and a run with a caveat is dashed."""
    if not any(run.evaluations for run in runs):
        return None
    figure, axes = _figure()
    for index, run in enumerate(runs):
        steps, values = ([point[key] for point in run.evaluations] for key in ("step", unit))
        colour = COLOURS[index % len(COLOURS)]
        axes.plot(steps, values, "o--" if run.marks else "o-", color=colour, markersize=4)
    axes.set(xlabel="Updates", ylabel="Normalised score" if unit == "score" else "Return", xlim=0)
    axes.axhline(0, color=GREY, linewidth=0.8)  # Without it, a flat curve's noise fills the plot.
    return figure
