"""The report's plots. Each function returns a figure, or None if the build holds nothing for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lease_envs.builds.build import Build
from lease_envs.learning.refinement import PseudoLabels, select

BLUE, ORANGE, GREY = "#2b62b0", "#d6801f", "#9aa5b4"
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,  # A user's dollar signs are text.
}


def _figure(
    rows: int = 1, columns: int = 1, height: float = 3.4, **shared: Any
) -> tuple[Figure, Any]:
    figure = Figure((8.4, height), dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns, **shared)


def _unit(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)


def learned_against_true(build: Build) -> Figure | None:
    """The paper's Fig. 4."""
    if (true := build.true_rewards) is None:
        return None
    rows, correlations = (
        build.data.spread_rows(500),
        build.manifest["results"]["true_reward_correlation"],
    )
    figure, both = _figure(1, 2, sharey=True)
    titles = {"pretrained": "Before refinement", "selected": "In use"}
    for axes, which, reward in zip(both, titles, (build.pretrained, build.reward), strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
        axes.scatter(
            _unit(true[rows]), _unit(reward.of(build.data.inputs(rows))), 8, BLUE, alpha=0.5
        )
        found = "undefined" if correlations[which] is None else f"{correlations[which]:.3f}"
        axes.set(title=f"{titles[which]}: correlation {found}", xlabel="True reward")
    both[0].set_ylabel("Learned reward")
    return figure


def selection(build: Build) -> Figure | None:
    arrays = build.arrays("verdicts")
    if not arrays or not len(arrays["labels"]):
        return None
    pseudo, limits = PseudoLabels(**arrays), build.settings.selection
    kept = select(pseudo, limits, build.settings.refining.refinement)
    figure, axes = _figure()
    for mask, colour, word in ((~kept, GREY, "Rejected"), (kept, BLUE, "Selected")):
        points = pseudo.confidence[mask], pseudo.uncertainty[mask]
        axes.scatter(*points, 5, colour, alpha=0.5, linewidths=0, label=f"{word}: {mask.sum():,}")
    axes.axvline(limits.min_confidence, color=ORANGE, linewidth=1, label="Thresholds")
    axes.axhline(limits.max_uncertainty, color=ORANGE, linewidth=1)
    axes.set(xlabel="Confidence", ylabel="Uncertainty")
    figure.legend(loc="outside upper center", ncols=3, markerscale=3)
    return figure


def model_error(build: Build) -> Figure:
    model, still = build.world.errors_by_horizon(build.data, build.held_out_rows)
    figure, axes = _figure()
    steps = np.arange(1, len(model) + 1)
    axes.plot(steps, model, ".-", color=BLUE, markersize=3, label="Model")
    axes.plot(steps, still, ".-", color=GREY, markersize=3, label="Guessing no change")
    axes.set(xlabel="Steps ahead", ylabel="Error, in standard deviations", ylim=0)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def clip_channels(
    build: Build, clips: Mapping[str, list[slice]], titles: Mapping[int, str]
) -> Figure:
    """One plot for each titled input column, with the best clips and the worst."""
    figure, grid = _figure(len(titles), height=0.8 + 1.3 * len(titles), sharex=True, squeeze=False)
    lines = {}
    for axes, (column, title) in zip(grid[:, 0], titles.items(), strict=True):
        for (word, found), colour in zip(clips.items(), (BLUE, ORANGE), strict=True):
            for rows in found:
                (lines[word],) = axes.plot(build.data.inputs(rows)[:, column], color=colour)
        axes.set_title(title, loc="left")
    grid[-1, 0].set_xlabel("Step of the clip")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=2)
    return figure


def learning_curves(runs: Sequence[tuple[str, list[dict[str, float]]]]) -> Figure | None:
    """From each run's title and evaluations."""
    runs = [run for run in runs if run[1]]
    if not runs:
        return None
    key = "score" if all("score" in found[0] for _, found in runs) else "return"
    figure, axes = _figure(height=3.2 + 0.2 * len(runs))
    lines = [
        axes.plot(*zip(*((e["step"], e[key]) for e in found), strict=True), "o-")[0]
        for _, found in runs
    ]
    axes.set(xlabel="Updates", ylabel="Normalised score" if key == "score" else "Return", xlim=0)
    axes.axhline(0, color=GREY, linewidth=0.8)  # Without it, a flat curve's noise fills the plot.
    figure.legend(lines, [title for title, _ in runs], loc="outside upper center")
    return figure
