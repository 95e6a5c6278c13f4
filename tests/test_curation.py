"""`lease rank`, on a hand that reaches for the origin."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import lease_envs
from lease_envs import LeaseError, LeaseWarning, Preferences, cli, load_dataset, rank
from lease_envs.apps.labelling.launch import prepare
from lease_envs.rewards.active_queries import PoolPosterior
from lease_envs.rewards.ranking.episodes import RankingSampler
from tests import hands

pytestmark = pytest.mark.filterwarnings("ignore:.*partly downloaded", "ignore:Left out")
COLUMNS = ["--observations", "x", "y", "--actions", "to_*", "--episode", "take"]


def read(path):
    with open(path, newline="") as file:
        return [*csv.DictReader(file)]


def write_stars(stars):
    lines = ["episode,rating", *(f"{episode},{given}" for episode, given in stars.items())]
    Path("stars.csv").write_text("\n".join(lines))
    return "stars.csv"


def test_a_table_is_ranked_by_its_own_names_which_stay_text(capsys):
    names = ["=1+1", "<script>alert(1)</script>", *(f"take {n}" for n in range(2, 60))]
    hands.table(names).to_csv("demos.csv", index=False)
    stars = write_stars({names[n]: 1 if hands.fault(n) else 5 for n in range(2, 40)})
    cli.main(["rank", "--dataset", "demos.csv", "--labels", stars, "--output", "out", *COLUMNS])
    assert "Keep 45 of 60 episodes." in capsys.readouterr().out
    rows = read("out/episodes.csv")
    assert [row["episode"] for row in rows] == ["'=1+1", *names[1:]]
    assert [row["keep"] for row in rows] == [str(not hands.fault(n)) for n in range(60)]
    assert json.loads(Path("out/keep.json").read_text()) == [
        name for n, name in enumerate(names) if not hands.fault(n)
    ]
    frames = pq.read_table("out/frames.parquet").to_pandas()
    means = frames.groupby("episode", sort=False)["score"].mean()
    assert means.tolist() == pytest.approx([float(row["score"]) for row in rows], abs=1e-3)
    page = Path("out/ranking.html").read_text()
    assert len(re.findall(r": drop \(-", page)) == 6 and len(re.findall(r": keep \(\+", page)) == 3
    assert "<script>alert" not in page and not Path("out/sarm_progress.parquet").exists()


def test_the_g1_sample_gives_lerobot_its_list_and_its_progress(shared, capsys):
    source = shutil.copytree(shared / "real-logs/lerobot_v21_g1", Path("g1"))
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    asked = prepare("g1", dataset="g1", mode="episodes").app.test_client().get("/api/pair").json
    assert asked["clip"]["start"] == 0  # One episode has its video, and all can be rated.
    stars = write_stars({25: 5, 26: 1, 28: 4, 31: 2})
    cli.main(["rank", "--dataset", "g1", "--labels", stars])
    printed = capsys.readouterr()
    assert '--dataset.episodes="$(cat ranked/keep.json)"' in printed.out
    assert "Do not trust these scores" in printed.err
    assert Path("ranked/keep.json").read_text() == "[25,27,28,29,30,32]"
    progress = pq.read_table("ranked/sarm_progress.parquet").to_pandas().set_index("index")
    assert progress.index.is_unique
    for episode, gain in ((26, -0.01), (27, 0.01)):
        own = pq.read_table(f"g1/data/chunk-000/episode_0000{episode}.parquet")["index"].to_numpy()
        assert (progress.loc[own[:50], "episode_index"] == episode).all()
        found = progress.loc[own[:50], "progress_sparse"].tolist()
        assert found == pytest.approx(gain * np.arange(50))
    assert before == {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    with pytest.raises(LeaseError, match="would change"):
        rank("g1", stars, "g1/ranked")
    with pytest.raises(LeaseError, match="video is missing"):
        rank("g1", stars, watch="observation.images.cam_high")


def test_only_an_earlier_ranking_is_overwritten():
    data = load_dataset(hands.arrays(8))
    Path("mine").mkdir()
    Path("mine/episodes.csv").write_text("my notes")
    for output, message in (("mine", "is not from a ranking"), ("mine/episodes.csv", "in the way")):
        with pytest.raises(LeaseError, match=message):
            rank(data, hands.ratings(data, 4), output)
    assert Path("mine/episodes.csv").read_text() == "my notes"
    for share, kept in ((0.5, 4), (0.25, 2)):
        with pytest.warns(LeaseWarning):
            rank(data, hands.ratings(data, 2), "out", share=share)
        assert [row["keep"] for row in read("out/episodes.csv")].count("True") == kept


@pytest.mark.parametrize(
    ("episodes", "stars", "options", "message"),
    [
        (2, {0: 1, 1: 5}, {}, "needs 3 episodes"),
        (6, {0: 3, 1: 3}, {}, "rated differently"),
        (6, {0: 1, 1: 5}, {"share": 80}, "--share above 0 and up to 1"),
        (6, {0: 1, 1: 5}, {"watch": "top"}, "have no camera"),
    ],
)
def test_what_cannot_be_ranked_is_refused(episodes, stars, options, message):
    with pytest.raises(LeaseError, match=message):
        rank(hands.arrays(episodes), write_stars(stars), "out", **options)
    assert not Path("out").exists()


def test_a_build_takes_no_camera():
    with pytest.raises(SystemExit, match="would have to predict the picture"):
        cli.main(["build", "demos", "--dataset", "demos.csv", "--watch", "top"])
    with pytest.raises(LeaseError, match="would have to predict the picture"):
        lease_envs.build("demos", hands.arrays(4), watch="top")


def test_the_page_asks_about_the_episodes_in_doubt_and_ends_in_a_ranking(monkeypatch):
    returns = np.zeros((2, 60))
    returns[:, [17, 40]] = [[9, 3], [-9, -3]]  # The samples disagree on these two alone.
    monkeypatch.setattr(RankingSampler, "learn", lambda *_: PoolPosterior(returns, 0.0))
    hands.table(range(60)).to_csv("demos.csv", index=False)
    reading = lease_envs.ReadOptions(observations=("x", "y"), actions=("to_*",), episode="take")
    write_stars({0: 1, 1: 5, 2: 4, 3: 5, 4: 2, 5: 5})
    page = prepare(
        "demos",
        dataset="demos.csv",
        read=reading,
        mode="episodes",
        labels=Path("stars.csv"),
        seed=0,
    )
    client = page.app.test_client()
    assert [client.get("/api/pair").json["clip"]["episode"] for _ in range(2)] == [17, 40]
    assert page.build_command.splitlines()[1].startswith("lease rank --dataset demos.csv")


def test_a_camera_shows_what_the_channels_hide_and_is_read_once():
    data = load_dataset(hands.arrays(60, faults=False))
    missed = np.arange(60) % 3 == 0
    shown = []

    def frames(rows):
        shown.extend(rows)
        pictures = []
        for row in rows:
            episode, step = data.locate(row)
            picture = np.full((32, 32, 3), np.random.default_rng(episode).integers(20, 120, 3))
            column = step * 28 // data.episode_lengths[episode] // (3 if missed[episode] else 1)
            picture[12:20, column : column + 4] = 255
            pictures.append(picture)
        return np.uint8(pictures)

    filmed = replace(data, videos={"top": frames})
    stars = np.where(missed[:30], 1, 5)
    labels = Preferences.from_grades(data.episode_starts[:30], data.episode_lengths[:30], stars)
    with pytest.warns(LeaseWarning, match="--watch adds"):
        assert rank(filmed, labels).keep[30:].all()
    seen = rank(filmed, labels, watch="top")
    assert seen.scores[missed].max() < seen.scores[~missed].min()
    assert not seen.keep[missed].any()
    assert seen.keep[~missed].sum() >= 38  # Of 40: the threshold lies near the good ones.
    decoded = len(shown)
    rank(filmed, labels, watch="top")
    assert decoded < len(data) / 3 and len(shown) - decoded <= 16
