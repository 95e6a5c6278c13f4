from pathlib import Path

import numpy as np
import pytest

from lease_envs import LeaseError, build
from lease_envs.apps.report import plots
from lease_envs.apps.report.page import extreme_clips, write_report
from lease_envs.builds.build import load_build
from tests import toy


def test_the_best_clips_are_truly_better_than_the_worst(builds):
    stored = load_build("toy")
    best, worst = (
        [stored.true_rewards[rows].mean() for rows in c] for c in extreme_clips(stored).values()
    )
    assert len(best) == 3 and min(best) > 2 and max(worst) < -2


def test_model_error_grows_with_the_horizon_but_stays_below_standing_still(builds):
    stored = load_build("toy-paper")
    model, still = stored.world.errors_by_horizon(stored.data, stored.held_out_rows, horizon=15)
    assert model.shape == (15,) and model[-1] > 2 * model[0] and (model < 0.3 * still).all()


def test_the_selection_plot_marks_the_pairs_that_were_kept(builds):
    stored = load_build("toy-paper")
    _, selected = (dots.get_offsets() for dots in plots.selection(stored).axes[0].collections)
    assert len(selected) == stored.manifest["results"]["refinement"]["pairs_kept"]
    assert np.all(selected[:, 0] > 0.6) and np.all(selected[:, 1] < 0.3)


def test_a_report_without_true_rewards_or_generated_pairs_lists_the_suspects(tmp_path):
    labels = toy.write_labels(tmp_path / "<i>labels.csv", toy.logs())
    labels.write_text(labels.read_text().replace(",first\n", ",second\n", 1))
    settings = toy.TINY | {"folds": 2, "refinement": "fewer"}
    stored = build("plain", toy.without(toy.logs(), "rewards"), labels, **settings)
    write_report("plain", path := tmp_path / "report.html")
    page, suspect = path.read_text(), stored.manifest["results"]["suspected_mistakes"][0]
    assert "no rewards of its own" in page and "no generated pairs" in page
    assert "&lt;i&gt;labels.csv" in page
    assert f"<td>episode {suspect['first_episode']}, step {suspect['first_start']}</td>" in page
    with pytest.raises(LeaseError, match="Cannot read a result from nowhere"):
        write_report("plain", path, [Path("nowhere")])
