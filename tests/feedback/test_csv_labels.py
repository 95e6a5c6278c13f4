from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import LeaseError, LeaseWarning, load_dataset, load_preferences
from lease_envs.data.transitions import Numbering
from tests import toy
from tests.toy import HEADER

DATA = load_dataset(toy.without(toy.logs(4, 20), "next_observations"))
CLEAN = f"{HEADER}\n3,12,1,0,8,first\n0,4,2,10,5,tie\n1,1,1,2,3,skip\n2,0,0,19,1,second\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"

    def load(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_preferences(path, DATA)

    return load


def test_rows_resolve_past_timeouts_and_up_to_an_episodes_last_step(load):
    preferences = load(CLEAN)
    assert preferences.labels.tolist() == [0, 0.5, 1]
    assert preferences[:1].first.tolist() == [list(range(72, 80))]
    assert preferences[1:2].second.tolist() == [list(range(50, 55))]
    assert preferences[2:].second.tolist() == [[19]]
    assert preferences.lengths.tolist() == [8, 5, 1]
    assert preferences != load(CLEAN.replace("tie", "first"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("skip", "NA"),
        CLEAN.upper(),
        CLEAN.replace("_", " ").title(),
        CLEAN.replace(",", " , "),
        CLEAN.replace("3,12", "3.0,12.00"),
        CLEAN.replace(",", ";").replace("3;12", "3,0;1.2e+01"),
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'Gait study; "week 3, left leg\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
        CLEAN.replace("\n", ',"café, then\nmore"\n', 3).encode("cp1252").replace(b"\nmore", b"", 1),
        "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
        CLEAN.replace("tie\n", f"tie\n{HEADER}\n"),
    ],
)
def test_files_as_people_save_them_equal_the_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,16,1,0,5,first", "steps 16 to 20 lie outside episode 0"),
        ("0,0,4,0,5,first", "no episode 4"),
        ("0,0,1,0,5,left", "preferred is 'left'"),
        ("0,0,1,0,5,1", "disagree on what digits mean"),
        ("0,0,1,0,5", "preferred is ''"),
        ("0,-1,1,0,5,first", "first_start is '-1'"),
        ("0,1.5,1,0,5,first", "first_start is '1.5'"),
        ("0,1.000,1,0,5,first", "thousands or a decimal"),
        ("0,nan,1,0,5,first", "first_start is 'nan'"),
        ("0,0,1,0,0,first", "length is 0"),
        ('0,0,1,0,5,first,"one\n0,0,1,0,5,tie,"two', "quotation mark is never closed"),
        ('0,0,1,0,5,first,"open\n0,0,1,0,5,tie', "quotation mark is never closed"),
    ],
)
def test_a_bad_row_is_refused_by_line(load, row, message):
    with pytest.raises(LeaseError, match=f"line 8: .*{message}"):
        load(f"Title\n{CLEAN}\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        (CLEAN.replace("length,", "steps,"), "line 1: the header lacks length"),
        (CLEAN.replace("preferred", "preferred,length"), "length exactly once"),
        (CLEAN + "0,0,1,0,5,tie\n" * 10_000, "limit of 10,000 labels"),
        (CLEAN + " " * 10_000_000, "limit of 10 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_refused(load, content, message):
    with pytest.raises(LeaseError, match=message):
        load(content)


@st.composite
def rows(draw):
    length = draw(st.integers(1, 20))
    places = [draw(st.integers(0, top)) for top in (3, 20 - length) * 2]
    return (*places, length, draw(st.sampled_from(["first", "tie", "second"])))


@given(st.lists(rows(), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_any_valid_rows_select_their_steps(load, rows, delimiter):
    lines = [HEADER.split(","), *rows]
    pairs = load("\n".join(delimiter.join(map(str, line)) for line in lines)).segments(DATA)
    episodes = DATA.inputs(slice(None)).reshape(4, 20, -1)
    for i, (a, a_start, b, b_start, length, word) in enumerate(rows):
        np.testing.assert_array_equal(pairs[i].first[0], episodes[a, a_start : a_start + length])
        np.testing.assert_array_equal(pairs[i].second[0], episodes[b, b_start : b_start + length])
        assert pairs.labels[i] == ["first", "tie", "second"].index(word) / 2


@given(st.text('0123,;."-e \n\r\x00firstie', max_size=40))
def test_any_text_is_read_or_refused_by_line(load, text):
    try:
        assert len(load(CLEAN + text)) >= 3
    except LeaseError as error:
        assert ", line " in str(error)


def test_a_file_past_the_limit_is_refused_without_reading_on(load):
    with pytest.raises(LeaseError, match=r"line 10003: .*limit of 10,000 labels"):
        load(CLEAN + "0,0,1,0,5,tie\n" * 700_000)


def numbered(episodes, first_steps=(0, 0, 0, 0)):
    return replace(DATA, numbering=Numbering(np.array(episodes), np.array(first_steps)))


def first_rows(tmp_path, data, *rows):
    (tmp_path / "stars.csv").write_text("\n".join(["episode,start,length,rating", *rows]))
    return load_preferences(tmp_path / "stars.csv", data).first[:, 0].tolist()


@pytest.mark.filterwarnings("error")
def test_episodes_and_steps_go_by_the_sources_numbers_and_names(tmp_path):
    starts = DATA.episode_starts
    assert first_rows(tmp_path, numbered([25, 26, 27, 32]), "32,1,2,5", "25.0,0,2,1") == [
        starts[3] + 1,
        0,
    ]
    named = numbered(["007", "7", "=a", "Lauf b"])
    assert first_rows(tmp_path, named, "7,0,2,5", "007,0,2,1", "'=a,0,2,1", "Lauf b,0,2,1") == [
        *starts[[1, 0, 2, 3]]
    ]
    cut = numbered([0, 0, 1, 1], [0, 500, 0, 700])
    assert first_rows(tmp_path, cut, "0,501,2,5", "1,700,2,1") == [starts[1] + 1, starts[3]]
    with pytest.raises(LeaseError, match="no episode 28; the data has episodes 25 to 32"):
        first_rows(tmp_path, numbered([25, 26, 27, 32]), "28,0,2,5")
    with pytest.raises(LeaseError, match="steps 499 to 500 lie outside episode 0, which is cut"):
        first_rows(tmp_path, cut, "0,499,2,5")


def test_a_file_that_could_count_by_order_says_how_it_was_read(tmp_path):
    starts = DATA.episode_starts
    with pytest.warns(LeaseWarning, match="counted from 0 in the order of loading"):
        assert first_rows(tmp_path, numbered([1, 2, 3, 4]), "0,0,2,5", "2,0,2,1") == [0, starts[2]]
    with pytest.warns(LeaseWarning, match="taken as the logs' own numbers"):
        assert first_rows(tmp_path, numbered([1, 2, 3, 4]), "1,0,2,5", "2,0,2,1") == [0, starts[1]]
