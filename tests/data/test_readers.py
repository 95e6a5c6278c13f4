"""Each format, from files written here to its layout and from real ones."""

import io
import json
import shutil
import sys
from pathlib import Path

import av
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lease_envs import LeaseError, LeaseWarning, cli, load_dataset

PLANT = {"observations": ["Temp*"], "actions": "Heater (%)"}
TABLE = "Time,Temp 1,Temp 2,Heater (%)\n0,20.5,19.25,0\n0.5,21.5,19.5,100\n1,22.5,19.75,50\n"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def table(text, name="plant.csv", **options):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return load_dataset(name, **(PLANT | options))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ", "),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ";").replace(".", ","),
        "Rig 4, run 7\n\n" + TABLE + "\n\n",
        "# " + TABLE,
        TABLE.replace("(%)\n", "(%)\ns,C,C,%\n"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text):
    data = table(text, time="time")
    assert data.input_names == ("Temp 1", "Temp 2", "Heater (%)")
    assert data.inputs(slice(None)).tolist() == [
        [20.5, 19.25, 0],
        [21.5, 19.5, 100],
        [22.5, 19.75, 50],
    ]
    assert (data.rate, data.has_next.tolist(), data.discrete) == (2, [True, True, False], False)


def test_csv_parquet_and_a_data_frame_agree():
    expected, frame = table(TABLE).fingerprint, pd.read_csv("plant.csv")
    frame.to_parquet("plant.parquet")
    for source in (frame, "plant.parquet", pa.table(frame)):
        assert load_dataset(source, **PLANT).fingerprint == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE, {"actions": "Heeter (%)"}, r"Did you mean 'Heater \(%\)'.*'Time', 'Temp 1'"),
        (TABLE, {"actions": "Temp 2"}, "both match 'Temp 2'"),
        (TABLE, {"observation_names": ["a"]}, "1 different names for 2 values"),
        (TABLE.replace("21.5,", ""), {}, "one cell for each column"),
        (TABLE.replace("Temp 2", "Temp 1"), {}, "Two columns are named"),
        ("Temp;Heater (%)\n0,5;1.200\n0,25;900\n", {}, "decimal commas.*'1.200'"),
        ("Temp;Heater (%)\n1,500;1\n2,250;9\n", {}, "holds '1,500'"),
        ("run,Temp,Heater (%)\n1,2,3\n2,2,3\n1,2,3\n", {"episode": "run"}, "comes again"),
        ("t,Temp,Heater (%)\n01/02/2024,2,3\n02/02/2024,2,3\n", {"time": "t"}, "either way round"),
        ("", {}, "no rows of numbers"),
        (LFS, {}, "LFS pointer"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(text, options, message):
    with pytest.raises(LeaseError, match=message):
        table(text, **options)


def test_gaps_and_missing_rows_end_episodes_and_keep_the_sources_numbers():
    stamps = pd.Timestamp("2024-01-31") + pd.to_timedelta([0, 1, 2, 9, 10, 11, 12, 0, 1], "s")
    values = [0, 1, 2, 3, 4, np.nan, 6, 7, 8]
    frame = pd.DataFrame({"run": [*"aaaaaaabb"], "t": stamps, "Temp": values, "Heater (%)": 1.0})
    with pytest.warns(LeaseWarning) as caught:
        data = load_dataset(frame, **PLANT, episode="run", time="t")
    assert "Bridged 1" in str(caught[0].message) and "row 2" in str(caught[1].message)
    assert (data.episode_lengths.tolist(), data.rate) == ([3, 4, 2], 1)
    assert data.next_observations.ravel().tolist() == [1, 2, 2, 4, 5, 6, 6, 8, 8]
    episodes, steps = data.source_numbers(np.arange(9))
    assert ("".join(episodes), steps.tolist()) == ("aaaaaaabb", [0, 1, 2, 3, 4, 5, 6, 0, 1])


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=7), min_size=1, max_size=4),
    st.integers(1, 5),
)
def test_every_kept_step_knows_its_place_and_its_own_successor(runs, length):
    rows = [
        (3 * e + 5, 100 * e + t if ok else np.nan)
        for e, r in enumerate(runs)
        for t, ok in enumerate([True, *r])
    ]
    frame = pd.DataFrame(rows, columns=["episode", "obs"]).assign(action=0.5)
    data = load_dataset(frame, episode_length=length)
    values = data.observations.ravel()
    assert {*frame["obs"].dropna()} <= {*values.tolist()}  # Short gaps are bridged.
    episodes, steps = data.source_numbers(np.arange(len(data)))
    assert ((episodes - 5) // 3 * 100 + steps).tolist() == values.tolist()
    assert data.has_next.tolist() == np.isin(values + 1, values).tolist()
    assert (data.next_observations.ravel() == values + data.has_next).all()
    assert data.episode_lengths.max() <= length and data.truncations[~data.has_next].all()


def test_files_join_in_natural_order_as_a_list_a_folder_or_a_pattern():
    Path("runs").mkdir()
    Path("runs/README.txt").write_text("Notes")
    for number in (10, 2):
        table(TABLE.replace("20.5", str(number)), f"runs/run{number}.csv")
    for source in ("runs", "runs/*.csv", ["runs/run2.csv", "runs/run10.csv"]):
        data = load_dataset(source, **PLANT)
        assert data.observations[data.episode_starts, 0].tolist() == [2, 10]
        assert data.numbering.files.tolist() == ["run2.csv", "run10.csv"]
    table(TABLE.replace("Temp 2", "Temp 3"), "runs/run3.csv")
    with pytest.raises(LeaseError, match=r"run3\.csv differ in 'Temp 2', 'Temp 3'"):
        load_dataset("runs", **PLANT)


def test_a_column_of_choices_becomes_one_hot_when_asked():
    data = table("Temp,Heater (%)\n1,2\n2,0\n", action_type="discrete")
    assert data.discrete and data.actions.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert data.action_names[2] == "Heater (%)=2"


@pytest.mark.parametrize(
    ("name", "message"), [("a.pkl", "unknown format"), ("a.mcap", "ROS bag.*table")]
)
def test_other_formats_are_named_for_what_they_are(name, message):
    Path(name).write_bytes(b"\x80\x04")
    with pytest.raises(LeaseError, match=message):
        load_dataset(name)


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    Path("logs.zarr/data").mkdir(parents=True)
    Path("logs.zarr/.zgroup").write_text('{"zarr_format": 2}')
    with pytest.raises(LeaseError, match=r"Run: pip install 'zarr[<>]"):
        load_dataset("logs.zarr")


def shades(frames):
    """The number that each picture stands for: its grey level over 8."""
    assert frames.dtype == np.uint8 and frames.shape[-1] == 3
    return np.round(frames.mean(axis=(1, 2, 3)) / 8).astype(int).tolist()


def pictures(numbers):
    return np.broadcast_to(
        np.uint8(numbers)[:, None, None, None] * 8, (len(numbers), 64, 64, 3)
    ).copy()


def write_movie(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as movie:
        stream = movie.add_stream("libx264", 30, {"g": "5"}, width=64, height=64, pix_fmt="yuv420p")
        for picture in pictures(numbers):
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        movie.mux(stream.encode())


def png(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_lerobot(folder, version):
    """Episodes 4, 5 and 6 of ten steps. Row r holds r in its state and in both of its pictures."""
    rows, old = np.arange(30), version == "v2.1"
    steps = pa.table(
        {
            "observation.state": [[r, -r] for r in rows / 1],
            "action": [[r] for r in rows / 10],
            "episode_index": 4 + rows // 10,
            "frame_index": rows % 10,
            "wrist": [{"bytes": png(picture)} for picture in pictures(rows)],
        }
    )
    place = "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
    place = place if old else "chunk-{chunk_index:03d}/file-{file_index:03d}"
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["x", "y"]}},
        "action": {"dtype": "float32", "shape": [1], "names": ["x"]},
        **{key: {"dtype": "int64", "shape": [1]} for key in ("episode_index", "frame_index")},
        "top": {"dtype": "video"},
        "wrist": {"dtype": "image"},
    }
    for part in ("meta/episodes/chunk-000", "data/chunk-000"):
        (folder / part).mkdir(parents=True)
    info = {"codebase_version": version, "fps": 30, "chunks_size": 1000, "features": features}
    info |= {
        "data_path": f"data/{place}.parquet",
        "video_path": f"videos/{{video_key}}/{place}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    files = {f"episode_00000{4 + e}": rows[10 * e :][:10] for e in range(3)}
    for name, own in (files if old else {"file-000": rows[:20], "file-001": rows[20:]}).items():
        pq.write_table(steps.take(own), folder / f"data/chunk-000/{name}.parquet")
        if old:
            write_movie(folder / f"videos/top/chunk-000/{name}.mp4", own)
    if not old:  # The videos are split at another episode than the steps.
        write_movie(folder / "videos/top/chunk-000/file-000.mp4", rows[:10])
        write_movie(folder / "videos/top/chunk-000/file-001.mp4", rows[10:])
        where = {"chunk_index": [0] * 3, "file_index": [0, 1, 1], "from_timestamp": [0, 0, 1 / 3]}
        episodes = {"episode_index": [4, 5, 6]} | {f"videos/top/{k}": v for k, v in where.items()}
        pq.write_table(pa.table(episodes), folder / "meta/episodes/chunk-000/file-000.parquet")
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_gives_names_numbers_and_each_rows_own_frame(tmp_path, version):
    data = load_dataset(write_lerobot(tmp_path / "robot", version))
    assert data.input_names == ("state.x", "state.y", "action.x")
    assert (data.rate, data.cameras, data.episode_lengths.tolist()) == (
        30,
        ("top", "wrist"),
        [10] * 3,
    )
    assert data.observations[:, 0].tolist() == list(range(30))
    assert data.source_numbers(23) == (6, 3)
    for camera in data.cameras:
        for rows in (range(30), [29, 3, 3, 17], [26]):
            assert shades(data.frames(camera, rows)) == list(rows)
    assert load_dataset(tmp_path / "robot", observations="*.y").observation_names == ("state.y",)


def test_lerobot_files_that_are_missing_or_pointers_are_reported(tmp_path):
    folder = write_lerobot(tmp_path / "robot", "v2.1")
    info = json.loads((folder / "meta/info.json").read_text()) | {"total_frames": 30}
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "data/chunk-000/episode_000004.parquet").write_text(LFS)
    (folder / "videos/top/chunk-000/episode_000005.mp4").unlink()
    with pytest.warns(LeaseWarning, match="20 of 30 steps; 1 files are Git LFS"):
        data = load_dataset(folder)
    assert shades(data.frames("top", [12])) == [22]
    with pytest.raises(LeaseError, match=r"video is missing.*episode_000005"):
        data.frames("top", [0])
    (folder / "meta/info.json").write_text("")
    with pytest.raises(LeaseError, match="empty or incomplete"):
        load_dataset(folder)


def test_robomimic_demos_go_by_number_and_success_ends_nothing():
    with h5py.File("demos.hdf5", "w") as file:
        for number in (10, 2):
            rows, demo = number + np.arange(8), file.create_group(f"data/demo_{number}")
            demo.update({"actions": np.zeros((8, 1)), "dones": rows > number + 2})
            for group, shift in (("obs", 0), ("next_obs", 1)):
                demo.update({f"{group}/z": rows[:, None] + shift, f"{group}/a": np.zeros((8, 2))})
            demo["obs/front"] = pictures(rows)
    data = load_dataset("demos.hdf5", observations=["z", "a"])
    assert data.observation_names == ("a[0]", "a[1]", "z[0]")
    assert data.channels.keys == {"a": (2,), "z": (1,)}
    assert data.episode_lengths.tolist() == [8, 8] and not data.terminations.any()
    assert data.next_observations[[7, 15], 2].tolist() == [10, 18]
    assert shades(data.frames("front", [1, 2, 7, 9])) == [3, 4, 9, 11]
    assert data.source_numbers([0, 8])[0].tolist() == [2, 10]


def test_zarr_as_a_folder_or_a_zip_and_with_a_chunk_missing():
    root, rows = zarr.open_group("logs.zarr", mode="w", zarr_format=2), np.arange(1, 11)
    arrays = {"state": rows[:, None] / 1, "action": rows[:, None] / 2, "img": pictures(rows) / 1}
    for key, values in arrays.items():
        root.create_array(f"data/{key}", data=values, chunks=(4, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array([3, 10]))
    for source in ("logs.zarr", shutil.make_archive("logs", "zip", ".", "logs.zarr")):
        data = load_dataset(source)
        assert data.episode_lengths.tolist() == [3, 7]
        assert shades(data.frames("img", [2, 3, 8])) == [3, 4, 9]
    Path("logs.zarr/data/state/1.0").unlink()
    with pytest.raises(LeaseError, match="lacks 1 of its 3 chunks"):
        load_dataset("logs.zarr")


@pytest.mark.parametrize(
    ("path", "steps", "episodes", "widths"),
    [
        ("pusht/pusht_lowdim.zarr.zip", 25650, 206, (5, 2)),
        ("robosuite_lift/demo.hdf5", 1384, 3, (31, 7)),
        ("robomimic_lift/lift_low_dim.hdf5", 117, 2, (55, 7)),
        ("rlds_bridge", 20, 2, (7, 7)),
    ],
)
@pytest.mark.filterwarnings("error::lease_envs.LeaseWarning")
def test_real_logs_need_no_options(shared, path, steps, episodes, widths):
    data = load_dataset(shared / "real-logs" / path)
    assert (len(data), len(data.episode_lengths)) == (steps, episodes)
    assert (len(data.observation_names), len(data.action_names)) == widths


def test_real_rlds_agrees_with_tfrecords_own_loader(shared):
    from tfrecord import tfrecord_loader

    folder = shared / "real-logs/rlds_bridge"
    data, (_, second) = load_dataset(folder), tfrecord_loader(str(folder / "first2.tfrecord"), None)
    np.testing.assert_array_equal(data.observations[10:].ravel(), second["steps/observation/state"])
    expected = Image.open(io.BytesIO(second["steps/observation/image_0"][3]))
    np.testing.assert_array_equal(data.frames("image_0", [13])[0], expected)


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
def test_the_real_av1_video_seeks_to_the_frames_that_plain_decoding_gives(shared, capsys):
    data = load_dataset(folder := shared / "real-logs/lerobot_v21_g1")
    with av.open(next(folder.rglob("*.mp4"))) as movie:
        frames = enumerate(movie.decode(video=0))
        expected = {i: f.to_ndarray(format="rgb24") for i, f in frames if i in (0, 101, 102, 220)}
    found = data.frames(data.cameras[0], data.episode_starts[4] + np.array([*expected]))
    np.testing.assert_array_equal(found, [*expected.values()])
    cli.main(["inspect", str(folder)])
    printed = capsys.readouterr().out
    for fact in ("LeRobot v2.1", "25 to 32", "30 steps a second", "1 of 8", "action.kRightElbow"):
        assert fact in printed
