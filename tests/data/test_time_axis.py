"""What a table's rows mean in time."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lease_envs import LeaseError, LeaseWarning, load_dataset
from lease_envs.data.summary import describe_logs
from tests.data.exports import (
    CHANNELS,
    as_long,
    assert_holds,
    history,
    load,
    load_quietly,
    saved,
    strict,
)

TANK = history()
RUNS = [history(50 + 10 * run, seed=run).assign(time=lambda f: f.index * 60) for run in range(3)]
NUMBERED = pd.concat([run.assign(episode=number) for number, run in enumerate(RUNS)])
layouts = pytest.mark.parametrize("layout", [pd.DataFrame, as_long], ids=["wide", "long"])


def in_seconds(frame):
    return frame.rename(columns={"time": "time (s)"})


@strict
@layouts
def test_runs_whose_time_restarts_are_all_kept(layout):
    assert_holds(load(in_seconds(layout(NUMBERED))), *RUNS)


@layouts
def test_a_restart_of_the_time_separates_runs_that_have_no_names(layout):
    assert_holds(load_quietly(in_seconds(layout(pd.concat(RUNS)))), *RUNS)


@strict
@layouts
def test_runs_that_are_sorted_by_time_together_are_told_apart(layout):
    interleaved = NUMBERED.sort_values("time", kind="stable")
    assert_holds(load(in_seconds(layout(interleaved))), *RUNS)


@strict
@layouts
@pytest.mark.parametrize("every", [1, 15, 60])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("America/Chicago", "2025-03-08"),
        ("America/Chicago", "2025-11-01"),
        ("Europe/Berlin", "2025-03-29"),
        ("Europe/Berlin", "2025-10-25"),
        ("Australia/Sydney", "2025-04-05"),
    ],
)
def test_a_change_of_the_clock_is_converted_to_true_time(layout, every, zone, day):
    tank = history(2 * 1440 // every, start=day, every=f"{every}min", zone=zone)
    data = load(layout(tank))
    assert_holds(data, tank, period=60 * every)
    assert "daylight saving" in describe_logs(data)


@layouts
def test_a_repeated_hour_that_was_sorted_by_its_stamps_is_cut_out(layout):
    tank = history(600, start="2025-11-01 22:00", zone="America/Chicago")
    with pytest.warns(LeaseWarning) as caught:
        data = load(layout(tank.sort_values("time", kind="stable")))
    assert "repeats an hour" in str(caught[0].message)
    assert_holds(data, tank[:180], tank[300:])


def test_a_clock_with_a_rare_rule_needs_its_zone():
    tank = history(400, start="2025-04-05 21:00", zone="America/Santiago")
    with pytest.raises(LeaseError, match=r"runs back.*--time-zone"):
        load(tank)
    assert_holds(load(tank, time_zone="America/Santiago"), tank)
    with pytest.raises(LeaseError, match="no time zone 'Chile'"):
        load(tank, time_zone="Chile")


@strict
@layouts
def test_zone_names_on_the_stamps_give_true_time(layout):
    moments = pd.date_range("2025-11-02 00:00", periods=200, freq="1min", tz="America/Chicago")
    assert_holds(load(layout(TANK.assign(time=moments.strftime("%d-%b-%y %I:%M:%S %p %Z")))), TANK)


@strict
@layouts
def test_a_date_and_a_time_in_two_columns_are_one_stamp(layout):
    tank = history(start="2025-01-14 23:00")
    split = tank.assign(Date=tank.time.dt.strftime("%d/%m/%Y"), Time=tank.time.dt.time)
    assert_holds(load(layout(split.drop(columns="time"))), tank)


@strict
def test_parquets_time_type_joins_its_date():
    tank = history(start="2025-01-14 23:00")
    split = tank.assign(Date=tank.time.dt.date, Time=tank.time.dt.time).drop(columns="time")
    for columns in (split, split.drop(columns="Date")):
        pq.write_table(pa.table(columns), "plant.parquet")
        assert_holds(load("plant.parquet"), tank)


@strict
@layouts
def test_the_newest_row_first_is_put_in_order(layout):
    data = load(layout(TANK)[::-1])
    assert_holds(data, TANK)
    assert "newest row came first" in describe_logs(data)


FAST = history(every="250ms").time
CALENDAR = ("year", "month", "day", "hour", "minute")


@strict
@pytest.mark.parametrize(
    ("stamps", "period"),
    [
        ({"t": TANK.index / 50}, 0.02),
        ({"Elapsed (min)": TANK.index}, 60),
        ({"epoch_ms": 1_700_000_000_000 + TANK.index * 20}, 0.02),
        ({"step": TANK.index}, None),
        ({part.title(): getattr(TANK.time.dt, part) for part in CALENDAR}, 60),
        ({"time": TANK.time.dt.strftime("%Y%m%d%H%M%S")}, 60),
        ({"When": TANK.time.dt.strftime("%Y%m%dT%H%M")}, 60),
        ({"time": (TANK.time - TANK.time[0]).astype(str)}, 60),
        ({"time": FAST.dt.strftime("%d.%m.%Y %H:%M:%S:%f").str[:-3]}, 0.25),
        ({"time": FAST.dt.floor("s"), "Millitm": FAST.dt.microsecond // 1000}, 0.25),
        ({"stamp.sec": TANK.index // 4, "stamp.nanosec": FAST.dt.microsecond * 1000}, 0.25),
        ({"time": history(every="10s").time.dt.strftime("%m/%d/%Y %H:%M")}, 10),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_each_way_to_write_the_time_gives_the_order_and_the_rate(stamps, period):
    table = TANK.drop(columns="time").assign(**stamps)
    for rows in (table, table[::-1]):
        assert_holds(load(rows), TANK, period=period)


@strict
@pytest.mark.parametrize("name", ["time left", "remaining_time", "T", "t_in", "Month"])
def test_a_column_that_counts_down_is_not_the_time(name):
    assert_holds(load(TANK.drop(columns="time").assign(**{name: -TANK.index})), TANK, period=None)


@strict
@layouts
def test_shuffled_rows_are_put_in_order(layout):
    assert_holds(load(layout(TANK).sample(frac=1, random_state=0)), TANK)


@strict
@layouts
def test_an_instant_that_is_written_twice_is_one_step(layout):
    rows = layout(TANK)
    data = load(rows.loc[rows.index.repeat(2)])
    assert_holds(data, TANK)
    assert data.account.merged.total() == len(rows)


@strict
@layouts
def test_overlapping_exports_in_one_file_count_once(layout):
    assert_holds(load(layout(pd.concat([TANK[:120], TANK[80:]]))), TANK)


@layouts
def test_two_values_for_one_instant_are_refused(layout):
    corrected = pd.concat([TANK[:51], TANK[50:51].assign(PV=0.0), TANK[51:]])
    with pytest.raises(LeaseError, match="two different values of 'PV' for the same instant"):
        load(layout(corrected))


@layouts
def test_a_change_of_the_rate_is_refused_or_resampled(layout):
    times = np.append(np.arange(100) * 0.06, 6 + np.arange(100) * 0.01).round(2)
    table = in_seconds(layout(TANK.assign(time=times)))
    with pytest.raises(LeaseError, match=r"not evenly spaced.*Pass --rate"):
        load(table)
    resampled = pd.concat([TANK[:100], TANK[100::6]])
    assert_holds(load(table, rate=1 / 0.06), resampled, period=0.06)


ZONES = [history(seed=seed).assign(zone=name) for seed, name in enumerate(["north", "south"])]
BOTH_ZONES = pd.concat(ZONES).sort_values("time", kind="stable")


@layouts
def test_two_zones_with_a_row_each_are_two_series(layout):
    with pytest.warns(LeaseWarning, match="2 series, which 'zone' tells apart"):
        data = load(layout(BOTH_ZONES))
    assert_holds(data, *ZONES)
    assert data.episode_names.tolist() == ["north", "south"]


@strict
@layouts
def test_a_zone_is_chosen_with_where_or_named_as_the_episode(layout):
    assert_holds(load(layout(BOTH_ZONES), where="zone=south"), ZONES[1])
    assert_holds(load(layout(BOTH_ZONES), episode="zone"), *ZONES)


@layouts
@pytest.mark.parametrize("every", ["1min", "5s"])
def test_two_zones_that_no_column_tells_apart_are_refused(layout, every):
    both = pd.concat([history(seed=seed, every=every) for seed in range(2)])
    with pytest.raises(LeaseError, match="two different values"):
        load(layout(both.sort_values("time", kind="stable")))


def test_two_zones_that_take_turns_get_a_message():
    later = history(seed=1, start="2025-01-14 10:00:30")
    with pytest.warns(LeaseWarning, match="2 plants or zones in turn"):
        load(pd.concat([TANK, later]).sort_values("time"))


@strict
@pytest.mark.parametrize("rows", [np.r_[:120, 80:200], np.random.default_rng(0).permutation(200)])
def test_disorder_in_an_hour_that_some_clocks_repeat_is_no_change_of_the_clock(rows):
    tank = history(start="2025-10-26 01:15", every="1s")
    assert_holds(load(tank.iloc[rows]), tank, period=1)


def test_a_pause_in_a_ros_export_cuts_the_run():
    stamps = 1_700_000_000 * 10**9 + TANK.index * 10**7 + (TANK.index >= 120) * 3 * 10**9
    with pytest.warns(LeaseWarning, match="skips"):
        data = load(TANK.assign(time=stamps).rename(columns={"time": "%time"}))
    assert_holds(data, TANK[:120], TANK[120:], period=0.01)


@strict
def test_minutes_and_seconds_as_a_spreadsheet_shows_them():
    tank = history(start="2025-01-14 10:58:07.4", every="1s")
    shown = tank.time.dt.strftime("%M:%S.%f").str[:7]
    assert_holds(load(tank.assign(time=shown)), tank, period=1)


@strict
def test_a_period_index_gives_its_rate():
    frame = TANK.set_index(pd.PeriodIndex(TANK.time, freq="min")).drop(columns="time")
    frame.to_parquet("plant.parquet")
    for source in (frame, frame.rename_axis(None), "plant.parquet"):
        assert_holds(load_dataset(source, **CHANNELS), TANK)


@strict
def test_microseconds_at_a_kilohertz_need_no_warning():
    table = TANK.assign(time=TANK.index * 1000).rename(columns={"time": "time (us)"})
    assert_holds(load(table), TANK, period=1e-3)


@layouts
@pytest.mark.parametrize("missing", [[98, 99], [100], [99, 100]])
def test_nothing_is_bridged_across_a_pause(layout, missing):
    paused = TANK.assign(time=(TANK.index / 100 + 1.5 * (TANK.index >= 100)).to_numpy().round(2))
    paused.loc[missing, "PV"] = np.nan
    data = load_quietly(in_seconds(layout(paused).dropna(subset=layout(paused).columns[-1])))
    assert_holds(data, TANK[: min(*missing, 100)], TANK[max(*missing, 99) + 1 :], period=0.01)
    assert not data.account.bridged


def test_inspect_accounts_for_every_row():
    table = TANK.assign(MODE=np.where(TANK.index < 190, "AUTO", "MAN"))
    table.loc[[20, *range(60, 65)], "PV"] = np.nan
    table["SP"] = table.SP.where(table.index % 40 == 0)
    data = load_quietly(saved(pd.concat([table[:10], table[7:]])), where="MODE=AUTO")
    assert describe_logs(data).splitlines()[1:7] == [
        "Rows      203 read, 185 used",
        "Merged    3 rows: the same instant again",
        "Dropped   10 rows: left out by --where",
        "Dropped   5 rows: no value of 'PV'",
        "Held      180 in 'SP', from the last value written (see --hold)",
        "Bridged   1 in 'PV'",
    ]
