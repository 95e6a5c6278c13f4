"""What historians and building systems really export."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lease_envs import LeaseError, LeaseWarning
from tests.data.exports import (
    TAGS,
    as_long,
    assert_holds,
    history,
    load,
    load_quietly,
    on_change,
    saved,
    strict,
)

TANK = history()
LONG = as_long(TANK)
LINES = TANK.to_csv(index=False).splitlines()
MODES = np.select([TANK.index < 80, TANK.index < 120], ["AUTO", "MAN"], "CAS")


def text(*lines):
    return "\n".join(lines) + "\n"


def influx_table(number, tag):
    return [
        "#group,false,false,true,true,false,false,true,true",
        "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string",
        "#default,_result,,,,,,,",
        ",result,table,_start,_stop,_time,_value,_field,_measurement",
        *(
            f",,{number},2025-01-14T00:00:00Z,2025-01-15T00:00:00Z,{time:%FT%TZ},{value},{tag},tank"
            for time, value in zip(TANK.time, TANK[tag], strict=True)
        ),
    ]


@strict
def test_influxdbs_export_gives_every_stamp():
    first, second, third = (influx_table(*numbered) for numbered in enumerate(TAGS))
    assert_holds(load(text(*first, *second[4:], *third[4:])), TANK)
    assert_holds(load(text(*first, "", *second, "", *third, "")), TANK)


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad"), (192, 0), ("GOOD", "Uncertain")])
def test_a_value_of_bad_quality_is_missing(good, bad):
    is_bad = (LONG.tag == "PV") & LONG.time.isin(TANK.time[[20, *range(100, 110)]])
    table = LONG.assign(value=LONG.value.mask(is_bad, 0), quality=np.where(is_bad, bad, good))
    bridged = TANK.assign(PV=TANK.PV.mask(TANK.index == 20).interpolate())
    for options in ({}, {"where": f"quality={good}"}):
        with pytest.warns(LeaseWarning) as caught:
            assert_holds(load(table, **options), bridged[:100], bridged[110:])
        assert "10 in 'PV'" in str(caught[1].message)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Good", True, False),
        ("Questionable", False, True),
        ("Status", "{ok}", "{fault}"),
        ("StatusCode", "Good", "BadNoCommunication"),
        ("PV_status", "Good", "Bad"),
    ],
)
def test_each_systems_own_quality_column_is_understood(name, good, bad):
    table = TANK.assign(PV=TANK.PV.mask(TANK.index == 20, 0))
    table = table if name == "PV_status" else as_long(table)
    table[name] = np.where((table == 0).any(axis=1), bad, good)
    bridged = TANK.assign(PV=TANK.PV.mask(TANK.index == 20).interpolate())
    assert_holds(load_quietly(table), bridged)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TANK.assign(Quality=np.where(TANK.index == 9, "Bad", "Good")), {}, "Quality=Good"),
        (LONG.assign(tag=LONG.tag.mask(LONG.index == 598, "sp")), {}, "spell both alike"),
        (TANK.assign(fan=1), {"where": "fan!=0"}, "drops nothing"),
    ],
)
def test_what_may_be_a_mistake_is_named(table, options, message):
    with pytest.warns(LeaseWarning) as caught:
        load(table, **options)
    assert message in str(caught[0].message)


def test_an_unknown_quality_is_not_guessed():
    table = LONG.assign(quality=np.where(LONG.index % 50, "A", "S"))
    with pytest.raises(LeaseError, match="unknown which of these mean a good value"):
        load(table)


@pytest.mark.parametrize("alive", [slice(0, 120), slice(90, 200)], ids=["dies", "begins late"])
def test_a_tag_that_is_silent_is_missing_and_named(alive):
    table = LONG[(LONG.tag != "PV") | LONG.time.isin(TANK.time[alive])]
    with pytest.warns(LeaseWarning, match=f"{200 - len(TANK[alive])} in 'PV'"):
        assert_holds(load(table), TANK[alive])


@strict
def test_a_value_that_is_written_on_change_holds():
    wide = TANK.assign(SP=on_change(TANK.SP))
    for table in (wide, as_long(wide).dropna()):
        data = load(table)
        assert_holds(data, TANK)
        assert data.account.held == {"SP": 195}


@strict
@pytest.mark.parametrize("with_time", [True, False])
def test_a_channel_on_every_fifth_row_is_one_run(with_time):
    slow = TANK.assign(PV=TANK.PV.where(TANK.index % 5 == 0))
    table = slow if with_time else slow.drop(columns="time")
    assert_holds(load(table), slow.ffill(), period=60 if with_time else None)


def test_a_value_does_not_hold_over_a_failure():
    is_down = (TANK.index >= 50) & (TANK.index < 120)
    table = TANK.assign(SP=on_change(TANK.SP).astype(object).mask(is_down, "Comm Fail"))
    assert_holds(load_quietly(table), TANK[:50], TANK[120:])


def test_hold_overrides_what_is_inferred():
    lost = TANK.assign(PV=TANK.PV.mask((TANK.index >= 50) & (TANK.index < 60)))
    assert_holds(load_quietly(lost), TANK[:50], TANK[60:])
    assert_holds(load(lost, hold="PV"), lost.ffill())
    with pytest.raises(LeaseError, match="Nothing matches --hold 'Level'"):
        load(lost, hold="Level")


@pytest.mark.parametrize("layout", [pd.DataFrame, lambda f: as_long(f, [*TAGS, "fan"]).dropna()])
@pytest.mark.parametrize(
    ("off", "on", "condition"),
    [(0, 1, "fan!=0"), ("OFF", "ON", "fan!=OFF"), ("Off", "On", "fan=1")],
)
def test_where_sees_a_status_that_is_written_on_change(layout, off, on, condition):
    fan = pd.Series(np.where((TANK.index >= 30) & (TANK.index < 70), on, off))
    assert_holds(load(layout(TANK.assign(fan=on_change(fan))), where=condition), TANK[30:70])


def test_a_condition_that_drops_nothing_says_so():
    table = TANK.assign(MODE=MODES)
    with pytest.raises(LeaseError, match=r"MODE!=MANUAL drops nothing.*Write MODE!=MAN\."):
        load(table, where="MODE!=MANUAL")
    with pytest.warns(LeaseWarning, match="MODE!=HAND drops nothing"):
        assert_holds(load(table, where="MODE!=HAND"), TANK)


@strict
def test_either_of_two_modes_is_kept_with_a_bar():
    table = TANK.assign(MODE=MODES)
    with pytest.raises(LeaseError, match=r'No row can meet all.*--where "MODE=AUTO\|CAS"'):
        load(table, where=["MODE=AUTO", "MODE=CAS"])
    assert_holds(load(table, where="MODE=AUTO|CAS"), TANK[:80], TANK[120:])


@strict
def test_a_long_tables_other_columns_choose_and_name_episodes():
    table = as_long(TANK.assign(batch=np.where(TANK.index < 50, "B7", "B8"), MODE=MODES))
    data = load(table, episode="batch", where="MODE!=MAN")
    assert_holds(data, TANK[:50], TANK[50:80], TANK[120:])
    assert data.episode_names.tolist() == ["B7", "B8", "B8"]
    assert_holds(load(table, where="batch=B8"), TANK[50:])


@strict
def test_a_long_tables_unit_column_gives_the_units():
    table = LONG.assign(unit=LONG.tag.map({"PV": "cm", "SP": "cm", "Valve": "%"}))
    channels = load(table).channels
    assert [channel.unit for channel in (*channels.readings, *channels.actions)] == [
        "cm",
        "cm",
        "%",
    ]
    table.loc[(table.tag == "PV") & (table.index > 300), "unit"] = "m"
    with pytest.raises(LeaseError, match="gives 'PV' the units 'cm', 'm'"):
        load(table)


def test_a_tag_with_no_stamps_is_named():
    with pytest.warns(LeaseWarning), pytest.raises(LeaseError, match="No row of 'SP' has a time"):
        load(LONG.assign(time=LONG.time.mask(LONG.tag == "SP")))


@strict
@pytest.mark.parametrize("form", ["named by file", "named by column", "long"])
def test_one_file_for_each_tag_is_joined_by_time(form):
    Path("points").mkdir()
    for number, tag in enumerate(TAGS):
        own = TANK.assign(SP=on_change(TANK.SP))[["time", tag]].dropna()
        if form == "named by file":
            saved(own.rename(columns={tag: "Value"}), f"points/{tag}.csv")
        else:
            saved(as_long(own, [tag]) if form == "long" else own, f"points/trend{number}.csv")
    for source in ("points", "points/*.csv"):
        assert_holds(load(source), TANK)


@strict
@pytest.mark.parametrize("heading", ["Timestamp", "{} time"])
def test_trends_side_by_side_each_have_their_own_times(heading):
    sparse = TANK.assign(SP=on_change(TANK.SP))
    trends = [sparse[["time", tag]].dropna(ignore_index=True) for tag in TAGS]
    named = [own.rename(columns={"time": heading.format(own.columns[1])}) for own in trends]
    assert_holds(load(saved(pd.concat(named, axis=1))), TANK)


@strict
@pytest.mark.parametrize("layout", [pd.DataFrame, lambda frame: as_long(frame).dropna()])
@pytest.mark.parametrize("cut", [100, 170])
def test_a_value_holds_from_one_days_file_to_the_next(layout, cut):
    sparse = TANK.assign(SP=on_change(TANK.SP))
    files = [saved(layout(sparse[:cut]), "day1.csv"), saved(layout(sparse[cut:]), "day2.csv")]
    assert_holds(load(files), TANK)


@pytest.mark.parametrize("decimals", [3, 1])
def test_overlapping_files_count_each_step_once(decimals):
    later = TANK[80:].round(dict.fromkeys(TAGS, decimals))
    files = [saved(TANK[:120], "week1.csv"), saved(later, "week2.csv")]
    with pytest.warns(LeaseWarning, match="40 steps of week2.csv are in an earlier file"):
        assert_holds(load(files), TANK[:120], later[40:])


@strict
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_table(encoding):
    table = TANK.rename(columns={"PV": "PV (°C)"}).assign(**{"Débit m³": "café"})
    path = saved("# Müller's rig\n" + table.to_csv(index=False), encoding=encoding)
    data = load(path, observations=["PV (°C)", "SP"])
    assert_holds(data, TANK)
    assert data.channels.readings[0].unit == "°C"


@strict
@pytest.mark.parametrize("words", [("OFF", "ON"), ("Closed", "Open"), ("False", "True")])
def test_states_are_zero_and_one(words):
    switched = TANK.assign(Valve=(TANK.Valve > TANK.SP).astype(int))
    wide = switched.assign(Valve=np.array(words)[switched.Valve])
    for table in (wide, as_long(wide)):
        assert_holds(load(table), switched)


@strict
def test_a_unit_in_every_cell_is_the_channels():
    wide = TANK.assign(PV=TANK.PV.map("{} °C".format), Valve=TANK.Valve.map("{}%".format))
    for table in (wide, as_long(wide)):
        data = load(table)
        assert_holds(data, TANK)
        assert (data.channels.readings[0].unit, data.channels.actions[0].unit) == ("°C", "%")
    wide.loc[150, "PV"] = "120 °F"
    with pytest.raises(LeaseError, match=r"row 150.*'120 °F'.*one unit"):
        load(wide)


@strict
def test_quoted_words_may_follow_a_comma_and_a_space():
    rows = [
        f'{line.replace(",", ", ")}, "{mode}, local"'
        for line, mode in zip(LINES[1:], MODES, strict=True)
    ]
    data = load(text('"time", "PV", "SP", "Valve", "MODE"', *rows), where="MODE=AUTO, local")
    assert_holds(data, TANK[:80])


@strict
def test_rows_of_descriptions_and_units_may_follow_the_header():
    data = load(
        text(LINES[0], ",Level of tank 1,Its set point,Inlet valve", ",cm,cm,%", *LINES[1:])
    )
    assert_holds(data, TANK)
    assert data.channels.actions[0].unit == "%"


def test_a_first_row_with_nan_is_no_header():
    rows = TANK[TAGS].assign(PV=TANK.PV.mask(TANK.index == 0))
    columns = {"observations": ["column 1", "column 2"], "actions": "column 3"}
    data = load_quietly(rows.to_csv(index=False, header=False, na_rep="nan"), **columns)
    assert_holds(data, TANK[1:], period=None)
    assert data.account.rows == 200


@strict
def test_a_panels_log_loses_only_its_own_markers():
    rows = [f'"{tag}";"{time:%d.%m.%Y %T}";{value};1' for time, tag, value in LONG.to_numpy()]
    header = '"VarName";"TimeString";"VarValue";"Validity"'
    data = load(
        text(
            header,
            *(row.replace(".", ",").replace(",", ".", 2) for row in rows),
            '"$RT_COUNT$";601;;',
        )
    )
    assert_holds(data, TANK)


@strict
def test_an_unused_column_named_timeout_ends_nothing():
    for timeout in (30, "never"):
        assert_holds(load(TANK.assign(Timeout=timeout)), TANK)


def test_a_header_that_is_wider_than_every_row_is_blamed():
    with pytest.raises(LeaseError, match="has 5 names, and its rows only 4 cells"):
        load(text(LINES[0] + ",Flow", *LINES[1:]))


def test_too_much_memory_is_refused_before_a_row_is_read(monkeypatch):
    wide = pd.DataFrame(np.ones((5, 500))).add_prefix("T").assign(Valve=1)
    monkeypatch.setattr("pyarrow.csv.read_csv", lambda *_: pytest.fail("the rows were read"))
    with pytest.raises(LeaseError, match="Lower --memory"):
        load(wide, observations="T*", memory=64)


def test_the_air_handler_loads_whole_with_its_statuses(shared):
    path = shared / "real-logs/air_handler/AHU7.csv"
    channels = {"observations": ["*AT (°F)", "SF Sts", "Occupancy"], "actions": "*Vlv Cmd (%)"}
    frame = pd.read_csv(path)
    is_step = frame["SAT (°F)"].notna()  # The other rows hold a change of status.
    running = frame["SF Sts"].ffill()[is_step]
    data = load_quietly(path, **channels)
    assert len(data) == is_step.sum() == 9999 and data.rate == pytest.approx(1 / 900, rel=1e-3)
    assert data.observations[:, -2].tolist() == running.tolist()
    data = load_quietly(path, **channels, where="SF Sts!=0")
    assert len(data) == running.sum() == 1318
