"""However a known history is exported, loading gives that history or names why it cannot."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lease_envs import LeaseError
from tests.data.exports import TAGS, as_long, assert_holds, history, load_quietly, on_change

STEPS = 130
STARTS = [
    ("UTC", "2025-01-14 10:00"),
    ("Europe/Berlin", "2025-03-04 09:00"),
    ("Europe/Berlin", "2024-12-31 23:30"),
    ("Europe/Berlin", "2025-03-30 01:15"),
    ("Europe/Berlin", "2025-10-26 01:15"),
    ("America/Chicago", "2025-03-09 01:15"),
    ("America/Chicago", "2025-11-02 00:15"),
    ("Australia/Sydney", "2025-04-06 01:15"),
]
LOCAL = ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"]
LOCAL += ["%d-%b-%y %H:%M:%S", "%a %b %d %H:%M:%S %Y", "date and time", "spreadsheet"]
ABSOLUTE = ["%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M:%S %Z", "%d-%b-%y %I:%M:%S %p %Z", "s", "ms"]


CHOICES = {
    "start": STARTS,
    "period": [1, 60, 300, 900],
    "batches": [1, 2, 3],
    "layout": ["wide", "long by time", "long by tag", "a file a tag"],
    "order": ["oldest first", "newest first", "shuffled"],
    "repeats": ["none", "each row", "overlap"],
    "stamps": LOCAL + ABSOLUTE,
    "sparse": [False, True],
    "units": [False, True],
    "marks": [(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ",")],
    "encoding": ["utf-8", "utf-8-sig", "utf-16", "cp1252"],
    "ending": ["\n", "\r\n"],
    "title": ["", "Trend export, Müller's rig\n\n"],
}


def draw_export(seed):
    rng = random.Random(seed)
    return SimpleNamespace(seed=seed, **{key: rng.choice(own) for key, own in CHOICES.items()})


def stamped(moments, spelling):
    wall = moments.tz_localize(None)
    if spelling == "date and time":
        return {"Date": wall.strftime("%Y-%m-%d"), "Time": wall.strftime("%H:%M:%S")}
    if spelling == "spreadsheet":
        return {"Time": (wall - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)}
    if spelling in ("s", "ms"):
        return {"Time": moments.as_unit(spelling).asi8}
    return {"Time": moments.strftime(spelling)}


def rows_of(export, batches):
    """Return the batches, which are of the same hours, as one wide table."""
    zone, start = export.start
    moments = pd.date_range(start, periods=STEPS, freq=f"{export.period}s", tz=zone)
    parts = []
    for number, batch in enumerate(batches):
        part = batch[TAGS].assign(**stamped(moments, export.stamps), batch=f"B{number}")
        parts.append(part.assign(SP=on_change(part.SP)) if export.sparse else part)
    wide = pd.concat(parts, ignore_index=True)
    if export.units:
        wide["PV"] = wide.PV.map(lambda level: f"{level} °C".replace(".", export.marks[1]))
    if export.repeats == "each row":
        wide = wide.loc[wide.index.repeat(2)]
    return pd.concat([wide[:25], wide[15:]]) if export.repeats == "overlap" else wide


def write(export, table, name):
    if export.order == "shuffled":
        table = table.sample(frac=1, random_state=export.seed)
    table = table[::-1] if export.order == "newest first" else table
    table = table.sample(frac=1, axis="columns", random_state=export.seed)
    delimiter, point = export.marks
    table = table.map(lambda x: str(x).replace(".", point) if x == x and type(x) is float else x)
    text = export.title + table.to_csv(sep=delimiter, index=False, lineterminator="\n")
    Path(name).write_bytes(text.replace("\n", export.ending).encode(export.encoding))
    return name


def files_of(export, wide):
    if export.layout == "wide":
        return [write(export, wide, "plant.csv")]
    long = as_long(wide).dropna()
    if export.layout == "a file a tag":
        return [
            write(export, own.drop(columns="tag"), f"{t}.csv") for t, own in long.groupby("tag")
        ]
    by_tag = export.layout == "long by tag"
    return [write(export, long.sort_values("tag", kind="stable") if by_tag else long, "plant.csv")]


def repeats_an_hour(export):
    """Whether the stamps are a wall clock's, and pass through the hour that it repeats."""
    zone, start = export.start
    moments = pd.date_range(start, periods=STEPS, freq=f"{export.period}s", tz=zone)
    return export.stamps in LOCAL and moments.tz_localize(None).has_duplicates


@pytest.mark.parametrize("seed", [*range(250), 356, 596, 762])
def test_an_export_gives_its_history_or_the_cause(seed):
    export = draw_export(seed)
    batches = [history(STEPS, export.seed + number) for number in range(export.batches)]
    try:
        data = load_quietly(files_of(export, rows_of(export, batches)), episode="batch")
    except LeaseError as error:
        assert "/" in export.stamps and "day and the month could be either way round" in str(error)
        return
    hides_pass = export.order == "shuffled" or export.repeats == "overlap" or export.sparse
    if hides_pass and repeats_an_hour(export) and +data.account.dropped:
        assert_only_true_steps(data, batches)
        return
    order = np.argsort(data.episode_names)
    assert data.episode_names[order].tolist() == [f"B{n}" for n in range(export.batches)]
    assert_holds(data, *(batches[place] for place in np.argsort(order)), period=export.period)


def assert_only_true_steps(data, batches):
    """Each episode is an unbroken stretch of a batch. Only two hours and a set point are lost."""
    assert len(data) >= len(batches) * (STEPS - 7200 * data.rate - 41)
    for start, end, name in zip(
        data.episode_starts, data.episode_ends, data.episode_names, strict=True
    ):
        truth = batches[int(name[1:])][TAGS].to_numpy(np.float32)
        found = data.inputs(slice(start, end))
        first = int((truth == found[0]).all(axis=1).argmax())
        np.testing.assert_array_equal(found, truth[first : first + len(found)])
