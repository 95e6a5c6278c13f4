"""Tables as plants export them."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import LeaseError, LeaseWarning, load_dataset

strict = pytest.mark.filterwarnings("error::lease_envs.LeaseWarning")
START = datetime(2024, 3, 14, 10)
TEMPS = [20.5, 21.5, 22.25, 23.0]
VALVES = [0.25, 0.5, 0.75, 0.125]
ROWS = [f"{temp},{valve}" for temp, valve in zip(TEMPS, VALVES, strict=True)]


def load(*lines, end="\n", **options):
    Path("plant.csv").write_bytes(("\n".join(lines) + end).encode(errors="surrogateescape"))
    return load_dataset("plant.csv", **{"observations": "temp", "actions": "valve"} | options)


def values(data):
    return data.observations[:, 0].tolist(), data.actions[:, 0].tolist()


def timed(stamps, name="Timestamp", **options):
    rows = [f"{stamp},{20 + i},{i % 3}" for i, stamp in enumerate(stamps)]
    return load(f"{name},temp,valve", *rows, **options)


@strict
@pytest.mark.parametrize(
    "lines",
    [
        ['"temp","valve"', *(f'"{i}",{row}' for i, row in enumerate(ROWS, 1))],
        ['"temp" "valve"', *(f'"{i}" {row.replace(",", " ")}' for i, row in enumerate(ROWS, 1))],
        ['"","temp","valve"', *(f'"{i}",{row}' for i, row in enumerate(ROWS, 1))],
        ["   temp     valve", *(f"  {row.replace(',', '      ')} " for row in ROWS)],
        ["Rig,4,run,7,by,the,night,shift", "a,temp,valve,b", *(f"1,{row},2" for row in ROWS)],
        ["temp and valve of rig 4", "temp,valve", *ROWS],
        [",temp,valve", "s,C,%", *(f"{i},{row}" for i, row in enumerate(ROWS))],
        ["temp,valve,Status,Status", *(f"{row},OK,Bad Input" for row in ROWS)],
        ["temp,valve,", *(f"{row}," for row in ROWS)],
        ["temp,valve", *(f"{row}," for row in ROWS)],
        ["temp,valve,note", *(f'{row},"two\nlines, and ""marks"""' for row in ROWS)],
        ["temp,valve,note", *(f"{row},caf\udce9" for row in ROWS)],
        ["sep=;", "temp;valve", *(row.replace(",", ";").replace(".", ",") for row in ROWS)],
        ["temp,valve", ROWS[0], "", *ROWS[1:], ",", ""],
    ],
)
def test_a_name_gets_its_own_columns_values(lines):
    assert values(load(*lines)) == (TEMPS, VALVES)


def test_a_row_of_units_is_kept():
    data = load(",temp,valve", "s,C,%", *(f"{i},{row}" for i, row in enumerate(ROWS)))
    assert (data.channels.readings[0].unit, data.channels.actions[0].unit) == ("C", "%")


def test_more_cells_than_names_are_refused():
    with pytest.raises(LeaseError, match="2 names, and its rows 3 cells"):
        load("temp,valve", *(f"{i},{row}" for i, row in enumerate(ROWS)))


@strict
@pytest.mark.parametrize("note", ['"unclosed', '5" pipe', 'said "no'])
def test_a_stray_quotation_mark_loses_no_row(note):
    rows = [f"{i},{i % 7},{note if i == 300 else 'fine'}" for i in range(1000)]
    assert values(load("temp,valve,note", *rows))[0] == [*range(1000)]


@strict
def test_an_unused_column_of_a_frame_never_matters():
    frame = pd.DataFrame({"temp": TEMPS, "valve": VALVES, "odd": [1.5, "Bad Input", None, {}]})
    text = pa.table({"temp": TEMPS, "valve": VALVES, "note": pa.array([*"abcd"], pa.string_view())})
    for table in (frame, text):
        assert values(load_dataset(table, observations="temp", actions="valve")) == (TEMPS, VALVES)


@pytest.mark.parametrize("last", ["3,2", "3,24,14"])
def test_a_cut_last_line_is_left_out(last):
    rows = [f"{i},{20 + i},{150 + i % 3}" for i in range(9)]
    with pytest.warns(LeaseWarning, match="Left out the table's last line"):
        data = load("n,temp,valve", *rows, last, end="")
    assert len(data) == 9 and data.action_low.tolist() == [150]


@pytest.mark.parametrize("title", [[], ["Rig 4"]])
def test_the_header_again_begins_a_new_run(title):
    data = load(*title, "temp,valve", *ROWS[:3], *title, "temp,valve", *ROWS)
    assert data.episode_lengths.tolist() == [3, 4]


SPELLINGS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%dT%H:%M:%S+01:00",
    "%Y/%m/%d %H:%M:%S",
    "%d-%b-%y %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S.000",
    "%m/%d/%Y %I:%M:%S %p",
    "%H:%M:%S",
]


@strict
@given(
    spelling=st.sampled_from(SPELLINGS),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], ["Export of 14 March"], ["a,b;c\td|e,1,2,3", ""]]),
    order=st.permutations(range(4)),
    start=st.sampled_from(
        [START, datetime(2024, 2, 29, 23, 59, 52), datetime(2024, 3, 4, 11, 59, 55)]
    ),
    quoted=st.booleans(),
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_a_table_is_never_misread_however_it_is_saved(
    spelling, delimiter, ending, title, order, start, quoted, mark
):
    stamps = [(start + timedelta(seconds=5 * i)).strftime(spelling) for i in range(4)]
    rows = [
        ("When", "temp", "valve", "Mode"),
        *zip(stamps, TEMPS, VALVES, ["AUTO"] * 4, strict=True),
    ]
    cell = '"{}"' if quoted else "{}"
    lines = [delimiter.join(cell.format(row[i]) for i in order) for row in rows]
    data = load(mark + ending.join([*title, *lines]), end=ending)
    assert (values(data), data.rate, data.episode_lengths.tolist()) == ((TEMPS, VALVES), 0.2, [4])


def test_an_ambiguous_day_and_month_is_named_and_can_be_stated():
    stamps = ["01/02/2024", "02/02/2024", "03/02/2024"]
    with pytest.raises(LeaseError, match="either way round"):
        timed(stamps)
    assert timed(stamps, time_format="%d/%m/%Y").rate == pytest.approx(1 / 86_400, rel=1e-3)


@strict
@pytest.mark.parametrize(
    ("name", "first", "step", "rate"),
    [
        ("time", 1_710_000_000, 0.02, 50),
        ("time", 1_710_000_000_000, 20, 50),
        ("timestamp", 1_710_000_000_000_000, 10_000, 100),
        ("time (ms)", 0, 20, 50),
        ("time_us", 0, 10_000, 100),
        ("time", 45_000, 1 / 30, 30),
        ("Time", 45_365.5, 10 / 86_400, 0.1),
    ],
)
def test_stamps_give_the_true_rate(name, first, step, rate):
    assert timed([first + step * i for i in range(30)], name).rate == pytest.approx(rate, rel=2e-3)


def test_stamps_of_unknown_unit_get_a_message():
    with pytest.warns(LeaseWarning, match="taken as seconds"):
        timed([20 * i for i in range(30)], "time")


@strict
def test_samples_stamped_in_whole_seconds_are_one_run():
    data = timed([START + timedelta(seconds=int(1.05 * i)) for i in range(200)])
    assert data.episode_lengths.tolist() == [200] and data.rate == pytest.approx(1 / 1.05, rel=0.01)


def test_a_gap_in_a_time_column_that_nobody_named_cuts_the_run():
    with pytest.warns(LeaseWarning, match="skips"):
        data = timed([START + timedelta(seconds=i, hours=10 * (i > 5)) for i in range(10)])
    assert data.episode_lengths.tolist() == [6, 4]


def test_empty_first_readings_are_counted_and_numbers_hold():
    with pytest.warns(LeaseWarning, match="Left out 2 of 6 rows"):
        data = load("temp,valve", ",1", ",2", *ROWS)
    assert data.source_numbers(np.arange(4))[1].tolist() == [2, 3, 4, 5]


@strict
def test_a_last_row_without_an_action_is_the_final_observation():
    data = load("temp,valve,terminated", "1,5,0", "2,6,0", "3,,1", "7,5,0", "8,6,0", "9,,0")
    assert data.next_observations.ravel().tolist() == [2, 3, 8, 9]
    assert data.end_reasons.tolist() == ["unknown", "cut off"] and data.has_next.all()


def test_words_are_missing_values_and_short_gaps_are_bridged():
    temps = [0, "Bad", "I/O Timeout", 3, 4, *["Bad"] * 4, 9, 10]
    valves = [1, 2, 3, "#N/A", 5, 6, 7, 8, 9, 10, 11]
    with pytest.warns(LeaseWarning) as caught:
        data = load("temp,valve", *(f"{t},{v}" for t, v in zip(temps, valves, strict=True)))
    assert "Bridged 3 missing values" in str(caught[0].message)
    assert values(data) == ([0, 1, 2, 3, 4, 9, 10], [1, 2, 3, 3, 5, 10, 11])
    assert data.episode_lengths.tolist() == [5, 2]


@strict
def test_rows_are_filtered_and_no_step_spans_those_left_out():
    modes = ["AUTO", "auto ", "MAN", "AUTO", "AUTO", "AUTO"]
    lines = ["temp,valve,MODE", *(f"{i},{i % 2},{mode}" for i, mode in enumerate(modes))]
    data = load(*lines, where=["MODE=AUTO", "temp<5"])
    assert values(data)[0] == [0, 1, 3, 4] and data.has_next.tolist() == [True, False, True, False]
    with pytest.raises(LeaseError, match=r"No row meets --where MODE=CAS.*'MAN'"):
        load(*lines, where="MODE=CAS")


@strict
def test_a_long_table_is_pivoted_and_resampled():
    events = [
        (0, "temp", 1),
        (0, "valve", 5),
        (1, "other", "Bad"),
        (3, "temp", 2),
        (4, "valve", 6),
        (6, "temp", 3),
    ]
    lines = [
        "timestamp,tag,value",
        *(f"{START + timedelta(seconds=t)},{k},{v}" for t, k, v in events[::-1]),
    ]
    data = load(*lines, rate=0.5)
    assert (values(data), data.rate) == (([1, 1, 2, 3], [5, 5, 6, 6]), 0.5)
    assert values(load(*lines)) == ([1, 2, 3], [5, 5, 6])  # The fastest tag sets the pace.


def test_run_names_are_text():
    data = load(
        "run,temp,valve",
        *(f"{run},{row}" for run, row in zip(["1.1", "1.10", "007", "7"], ROWS, strict=True)),
        episode="run",
    )
    assert data.episode_names.tolist() == ["1.1", "1.10", "007", "7"]


def test_logs_are_joined_by_name_with_those_already_loaded():
    first = load("temp,flow,valve", "1,2,3", "4,5,6", observations=["temp", "flow"])
    second = load("flow,valve,temp", "8,9,7", "8,9,7", observations=["flow", "temp"])
    assert load_dataset([first, second]).inputs(slice(1, 3)).tolist() == [[4, 5, 6], [7, 8, 9]]
    with pytest.raises(LeaseError, match="differ in 'flow'"):
        load_dataset([first, load("temp,valve", *ROWS)])
