"""The report: a build's advice, plots and clips as one self-contained HTML file."""

from collections.abc import Sequence
from pathlib import Path

from lease_envs.apps.player.viewer import Viewer
from lease_envs.apps.report.clips import PICTURE_WIDTH, ClipMaker, extremes, suspects
from lease_envs.apps.report.process import process_rows, responses
from lease_envs.apps.report.runs import Judgement, common_unit, judge, read_run
from lease_envs.base.errors import LeaseError, missing_extra
from lease_envs.base.files import write_atomically
from lease_envs.builds.build import Build, load_build
from lease_envs.builds.comparison import compare
from lease_envs.builds.summary import can_flag_mistakes, facts, main_features, main_inputs
from lease_envs.runs.advice import (
    Advice,
    in_order,
    next_step,
    on_logs,
    on_model,
    on_reward,
    on_runs,
)

try:
    import matplotlib

    from lease_envs.apps.report import plots
    from lease_envs.apps.report.standalone import render
except ImportError as error:
    raise missing_extra("report", error) from error

_SIGN = b": what LEASE learned</title>"


def _check_output(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise LeaseError(f"Cannot write {path}. Pass --output a file in a folder that exists.")
    if path.exists() and not (path.is_file() and _is_report(path)):
        raise LeaseError(
            f"{path} exists and is not a report, so it was left as it is. Pass another --output."
        )


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2000)
    return not start or _SIGN in start


def _effects(build: Build) -> list[tuple[str, float, str]]:
    """List each main input's title, importance and plot."""
    shares = main_features(build)
    curves = [plots.curve(build.reward, build.states, column) for column in shares]
    choices = ", ".join(f"{i} is {name}" for i, name in enumerate(build.data.action_names))
    titles = [
        f"The action ({choices})" if found.choices else build.reward_features.label(column)
        for column, found in zip(shares, curves, strict=True)
    ]
    figures = map(plots.address, plots.effects(curves))
    return [*zip(titles, shares.values(), figures, strict=True)]


def _against_true(build: Build) -> list[tuple[str, float | None, str]]:
    """List the title, correlation and plot of the reward against the true one, at each stage."""
    if (true := build.true_rewards) is None:
        return []
    correlations = build.manifest["results"]["true_reward_correlation"]
    stages = [("In use", correlations["selected"], build.reward)]
    if build.manifest["results"]["refinement"].get("selected") != "pretrained":
        stages.insert(0, ("Before refinement", correlations["pretrained"], build.pretrained))
    return [
        (title, found, plots.address(plots.learned_against_true(build, reward, true)))
        for title, found, reward in stages
    ]


def _advice(build: Build, titled: Build, judged: Judgement | None) -> list[Advice]:
    """List the boxes at the top. Their commands name the channels as `build` does."""
    estimates = judged.estimates if judged else None
    reward = on_reward(titled)
    model = on_model(titled, estimates.model_problem if estimates else "")
    findings = in_order([*on_logs(titled), reward, model])
    if judged is None:
        return [*findings, next_step(build, reward, model)]
    decision = on_runs(build, estimates, findings)
    steps = [] if decision.command else [next_step(build, reward, model, trained=True)]
    return [decision, *steps, *findings]


def write_report(
    name: str,
    path: Path,
    run_folders: Sequence[Path] = (),
    chosen_channels: Sequence[str] = (),
    against: str | None = None,
    camera: str | None = None,
) -> list[Advice]:
    """Write the report, and return the advice with which it opens."""
    _check_output(path)
    build = load_build(name)
    runs = [read_run(folder, build) for folder in dict.fromkeys(run_folders)]
    viewer = Viewer(
        build.data,
        build.task,
        chosen_channels,
        main=main_inputs(build),
        camera=camera,
        width=PICTURE_WIDTH,
    )
    clip_maker = ClipMaker(viewer)
    unit = common_unit(runs)
    comparison = compare(build, load_build(against)) if against else None
    judged = judge(build, runs, clip_maker) if runs else None
    titled = build.renamed(viewer.titled)
    advice = _advice(build, titled, judged)
    process = process_rows(titled)
    seconds = build.data.rate and 1 / build.data.rate
    with matplotlib.rc_context(plots.STYLE):
        drawn = {
            "selection": plots.selection(build),
            "horizon": plots.model_error(*titled.horizon_errors),
            "curves": plots.learning_curves(runs, unit),
        }
        figures = {key: figure and plots.address(figure) for key, figure in drawn.items()}
        effects = _effects(titled)
        stepped = [
            (
                response,
                plots.address(plots.step_response(response.changes, response.largest, seconds)),
            )
            for response in responses(titled, process)
        ]
        against_true = _against_true(build)

    page = render(
        "report.html",
        name=name,
        advice=advice,
        comparison=comparison,
        facts=list(facts(titled)),
        effects=effects,
        extremes=extremes(build, clip_maker),
        suspects=suspects(build, clip_maker),
        listed=build.manifest["results"].get("suspected_mistakes"),
        suspects_truncated=build.manifest["results"].get("suspects_truncated"),
        against_true=against_true,
        figures=figures,
        runs=[run.renamed(build.channels, viewer.titled) for run in runs],
        judged=judged,
        unit=unit,
        colours=plots.COLOURS,
        setup=clip_maker.viewer.setup(),
        stepped=stepped,
        can_flag_mistakes=can_flag_mistakes(build),
        process=[*process.values()],
    )
    write_atomically(path, page)
    return advice
