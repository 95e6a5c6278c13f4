"""Labels belong to their data."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import LeaseError, LeaseWarning, build, fit_reward, load_dataset, load_preferences
from lease_envs.feedback import label_file
from lease_envs.feedback.csv_labels import Clip, Pair, Rating, Row
from lease_envs.feedback.label_file import LabelFile, RatingFile
from tests import toy

ARRAYS = toy.logs(8, 20)
PATH = Path("labels.csv")


def episodes(*order):
    rows = (20 * np.array(order)[:, None] + np.arange(20)).ravel()
    return load_dataset({key: values[rows] for key, values in ARRAYS.items()})


DATA, OTHER = episodes(*range(6)), load_dataset(toy.logs(6, 20, seed=1))
ROWS = [
    Row(Pair(0, 3, 1, 0, 5), "first"),
    Row(Pair(4, 4, 4, 9, 5), "skip"),
    Row(Pair(5, 15, 2, 7, 5), "second"),
    Row(Pair(3, 0, 0, 10, 10), "tie"),
]


def labelled(path=PATH):
    file = LabelFile(path, DATA)
    for row in ROWS:
        file.add(row)
    return load_preferences(path, DATA)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / PATH
    return path, labelled(path)


@given(st.permutations(range(8)))
def test_labels_follow_their_clips_through_appending_and_reordering(saved, order):
    (path, labels), moved = saved, episodes(*order)
    assert load_preferences(path, moved).segments(moved) == labels.segments(DATA)
    assert labels.on(moved) == load_preferences(path, moved)


def test_labels_whose_clips_are_gone_are_named_and_stay_in_the_file():
    labels, fewer = labelled(), episodes(0, 1, 3, 4, 5)
    kept = labels[np.array([0, 2])].segments(DATA)
    with pytest.warns(LeaseWarning, match="1 of the labels in labels.csv .*: line 4. Restore"):
        assert load_preferences(PATH, fewer).segments(fewer) == kept
    with pytest.warns(LeaseWarning, match="labels.csv line 4"):
        assert labels.on(fewer).segments(fewer) == kept
    with pytest.warns(LeaseWarning):
        file = LabelFile(PATH, fewer)
    assert file.add(Row(Pair(0, 10, 2, 0, 10), "first")).preferred == "tie"
    file.add(Row(Pair(2, 1, 3, 1, 5), "first"))
    assert load_preferences(PATH, DATA).first[:, 0].tolist() == [3, 115, 60, 61]


def test_other_data_of_the_same_shape_is_refused_everywhere():
    labels = labelled()
    for use in (
        lambda: load_preferences(PATH, OTHER),
        lambda: LabelFile(PATH, OTHER),
        lambda: fit_reward(OTHER, labels),
        lambda: build("other", OTHER, labels, **toy.QUICK),
        lambda: labels.segments(OTHER),
    ):
        with pytest.raises(LeaseError, match="given on other data"):
            use()


def test_a_clip_that_differs_only_after_its_first_step_is_another_clip():
    labelled()
    changed = DATA.observations.copy()
    changed[7] += 1
    with pytest.warns(LeaseWarning, match="line 2"):
        assert len(load_preferences(PATH, replace(DATA, observations=changed))) == 2


def test_rows_without_fingerprints_stay_where_they_are_and_warn_if_others_moved():
    labelled()
    PATH.write_text(PATH.read_text().upper() + "1,0,2,0,5,first\n")
    with pytest.warns(LeaseWarning, match="lines 6 have no fingerprints"):
        assert load_preferences(PATH, episodes(5, 4, 3, 2, 1, 0)).first[-1, 0] == 20


def test_ratings_are_added_removed_and_followed():
    file, first, second = RatingFile(PATH, DATA), Clip(1, 2, 5), Clip(3, 0, 20)
    for row in (Rating(first, 4), Rating(Clip(0, 0, 5), None), Rating(second, 2)):
        assert file.add(row) == row
    assert file.add(Rating(first, 1)) == Rating(first, 4)
    assert PATH.read_text().startswith(
        "episode,rating,start,length,predicted,fingerprint\n1,4,2,5,,h"
    )
    PATH.write_text(PATH.read_text().replace("3,2,0,20", "3,2,,"))
    moved = load_preferences(PATH, episodes(3, 0, 1))
    assert (moved.first[:, 0].tolist(), moved.grades.tolist()) == ([42, 0], [4, 2])
    assert file.remove(first) and not file.remove(first)
    assert [row.rating for row in file.rows()] == [None, 2]
    with pytest.raises(LeaseError, match="holds ratings, so pairs"):
        LabelFile(PATH, DATA)


def test_saving_waits_until_no_thread_has_the_file_open(monkeypatch):
    file, read = LabelFile(PATH, DATA), label_file.read_table
    opened, release = threading.Event(), threading.Event()

    def slow_once(path):
        monkeypatch.setattr(label_file, "read_table", read)
        opened.set()
        release.wait(10)
        return read(path)

    monkeypatch.setattr(label_file, "read_table", slow_once)
    threads = [threading.Thread(target=f) for f in (file.rows, lambda: file.add(ROWS[0]))]
    threads[0].start()
    opened.wait(10)
    threads[1].start()
    threads[1].join(0.3)
    lines = len(PATH.read_text().splitlines())
    release.set()
    threads[1].join()
    assert (lines, file.rows()) == (1, ROWS[:1])
