"""Each robot format, as its writer means it."""

import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from tfrecord import TFRecordWriter

from lease_envs import LeaseError, LeaseWarning, load_dataset
from lease_envs.data.readers.video import encoded_frames, movie_frames
from tests import toy
from tests.data.test_readers import pictures, png, shades, write_lerobot


def test_a_termination_within_a_minari_episode_ends_one_as_in_arrays():
    arrays = toy.logs(4, 30)
    episodes = [*toy.episodes_of(arrays)]
    arrays["terminals"][14::30] = True  # The episodes' flags are views of it.
    by_minari = load_dataset(toy.write_minari("mine/flags-v0", episodes))
    assert by_minari.terminations.sum() == 4 and by_minari.episode_lengths.tolist() == [15] * 8
    np.testing.assert_array_equal(by_minari.terminations, load_dataset(arrays).terminations)


def write_rlds(shard="robot-train.tfrecord-00000-of-00001"):
    """Two episodes of states 0 to 3 and 10 to 13. The first terminates."""

    def tensor(dtype, *shape):
        return {"tensor": {"dtype": dtype, "shape": {"dimensions": [*map(str, shape)]}}}

    flags = {name: tensor("bool") for name in ("is_last", "is_terminal")}
    step = {
        "featuresDict": {
            "features": flags | dict.fromkeys(("observation", "action"), tensor("float32", 1))
        }
    }
    folder = Path("rlds")
    folder.mkdir()
    top = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}}
    (folder / "features.json").write_text(json.dumps(top))
    writer = TFRecordWriter(str(folder / shard))
    for first in (0, 10):
        writer.write(
            {
                "steps/observation": (
                    [first + 0.0, first + 1.0, first + 2.0, first + 3.0],
                    "float",
                ),
                "steps/action": ([0.25, 0.5, 0.75, 99.0], "float"),
                "steps/is_last": ([0, 0, 0, 1], "int"),
                "steps/is_terminal": ([0, 0, 0, int(first == 0)], "int"),
            }
        )
    writer.close()
    return folder / shard


def test_the_last_step_of_rlds_is_only_an_observation():
    data = load_dataset(write_rlds().parent)
    assert data.actions.ravel().tolist() == [0.25, 0.5, 0.75] * 2
    assert data.next_observations.ravel().tolist() == [1, 2, 3, 11, 12, 13]
    assert np.flatnonzero(data.terminations).tolist() == [2] and data.has_next.all()


def test_missing_shards_are_counted_and_a_flipped_bit_is_refused():
    shard = write_rlds("robot-train.tfrecord-00001-of-00004")
    with pytest.warns(LeaseWarning, match="1 of 4 shards"):
        load_dataset(shard.parent)
    content = bytearray(shard.read_bytes())
    content[content.index(np.float32(0.75).tobytes())] ^= 1
    shard.write_bytes(content)
    with pytest.warns(LeaseWarning), pytest.raises(LeaseError, match="checksum"):
        load_dataset(shard.parent)


def write_demos(*demos, **notes):
    with h5py.File("demos.hdf5", "w") as file:
        file.create_group("data").attrs.update(notes)
        for number, arrays in enumerate(demos):
            file.create_group(f"data/demo_{number}").update(arrays)
    return "demos.hdf5"


STEPS = np.arange(4.0)[:, None]
DEMO = {"actions": STEPS / 10, "obs/arm": STEPS}


def test_a_demo_that_lacks_something_is_named():
    with pytest.raises(LeaseError, match=r"demo_1 of .* has no actions"):
        load_dataset(write_demos(DEMO, {"obs/arm": STEPS}))
    with pytest.raises(LeaseError, match=r"demo_0 of .* has no obs/grip"):
        load_dataset(write_demos(DEMO, DEMO | {"obs/grip": STEPS}))


def test_a_huge_observation_is_refused_from_its_shape(monkeypatch):
    with h5py.File(write_demos(DEMO), "a") as file:
        file.create_dataset("data/demo_0/obs/cloud", (4, 3_000_000), "f4")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *_: pytest.fail("values were read"))
    with pytest.raises(LeaseError, match="limit"):
        load_dataset("demos.hdf5")


def test_robosuites_clock_is_no_channel():
    data = load_dataset(write_demos({"actions": STEPS, "states": STEPS * [0.05, 1, 2]}))
    assert data.observation_names == ("states[1]", "states[2]")
    assert data.observations[3].tolist() == [3, 6]


def test_liberos_observation_follows_its_action_and_its_pictures_are_upside_down():
    images = pictures(range(4))
    images[:, 0] = 255
    notes = {"bddl_file_name": "task.bddl", "macros_image_convention": "opengl"}
    data = load_dataset(write_demos(DEMO | {"obs/front": images}, **notes))
    np.testing.assert_allclose(data.inputs(slice(None)), [[0, 0.1], [1, 0.2], [2, 0.3]])
    assert data.next_observations.ravel().tolist() == [1, 2, 3]
    assert data.frames("front", [1])[0, [0, -1], 0, 0].tolist() == [8, 255]


def test_isaac_lab_gives_its_rate_and_its_successes():
    short = {key: values[:3] for key, values in DEMO.items()}
    start = {"initial_state/robot": np.zeros((1, 3))}
    timing = json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})
    with h5py.File(write_demos(short | start, DEMO | start, env_args=timing), "a") as file:
        file["data/demo_0"].attrs["success"] = True
        file["data/demo_1"].attrs["success"] = False
    data = load_dataset("demos.hdf5")
    assert (data.format, data.rate, data.observation_names) == ("Isaac Lab", 20, ("arm[0]",))
    assert data.end_reasons.tolist() == ["succeeded", "cut off"]


def test_a_cut_zip_and_a_d3rlpy_dump_are_named():
    zarr.open_group("logs.zarr", mode="w").create_array("data/state", data=STEPS)
    archive = Path(shutil.make_archive("logs.zarr", "zip", "logs.zarr"))
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(LeaseError, match="truncated"):
        load_dataset(archive)
    toy.write_hdf5("buffer.h5", {"observations_0": STEPS, "actions_0": STEPS, "num_episodes": 1})
    with pytest.raises(LeaseError, match="d3rlpy 2"):
        load_dataset("buffer.h5")


def test_sharded_zarr_arrays_load_and_a_missing_codec_is_named():
    root = zarr.open_group("logs.zarr", mode="w")
    for key in ("state", "action", "img"):
        root.create_array(f"data/{key}", data=STEPS + 1, chunks=(1, 1), shards=(2, 1))
    root.create_array("meta/episode_ends", data=np.array([4]))
    notes = Path("logs.zarr/data/img/zarr.json")
    notes.write_text(
        json.dumps(json.loads(notes.read_text()) | {"codecs": [{"name": "imagecodecs_jpegxl"}]})
    )
    for source in ("logs.zarr", shutil.make_archive("logs", "zip", ".", "logs.zarr")):
        with pytest.warns(LeaseWarning, match="jpegxl"):
            assert load_dataset(source).observations.ravel().tolist() == [1, 2, 3, 4]


def test_lerobots_language_and_rows_past_an_episodes_length(tmp_path):
    folder = write_lerobot(tmp_path / "robot", "v2.1")
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"]["language_events"] = {"dtype": "language", "shape": [1], "names": None}
    (folder / "meta/info.json").write_text(json.dumps(info))
    for path in folder.glob("data/*/*.parquet"):
        pq.write_table(
            pq.read_table(path).append_column(
                "language_events", pa.array([[{"role": "user"}]] * 10)
            ),
            path,
        )
    (folder / "meta/episodes.jsonl").write_text('{"episode_index": 5, "length": 7}\n')
    with pytest.warns(LeaseWarning, match="Left out 3 of 30 rows"):
        assert load_dataset(folder).episode_lengths.tolist() == [10, 7, 10]


def test_hevc_video_seeks_to_every_frame(tmp_path):
    with av.open(tmp_path / "top.mp4", "w") as movie:
        options = {"x265-params": "keyint=8:open-gop=1:bframes=4:scenecut=0:log-level=none"}
        stream = movie.add_stream("libx265", 30, options, width=64, height=64, pix_fmt="yuv420p")
        for picture in pictures(range(30)):
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        movie.mux(stream.encode())
    found = [shades(movie_frames(tmp_path / "top.mp4", np.array([n]), 30))[0] for n in range(30)]
    assert found == [*range(30)]


def test_sixteen_bit_depth_keeps_its_shades():
    depths = np.uint16([[1000, 2000], [3000, 4000]])
    assert encoded_frames([png(depths)])[0, ..., 0].tolist() == [[64, 128], [191, 255]]


@pytest.mark.parametrize("envs", [1, 3])
def test_a_replay_buffers_axes_are_never_taken_for_episodes(envs):
    states = np.arange(40.0)[:, None, None] % 20 + 100 * np.arange(envs)[:, None] + [0, 1]
    ends = np.repeat(np.arange(40)[:, None] % 20 == 19, envs, axis=1)
    arrays = {"observations": states, "actions": states / 2, "terminals": ends}
    if envs == 1:
        assert load_dataset(arrays).episode_lengths.tolist() == [20, 20]
    else:
        with pytest.raises(LeaseError, match=r"\[steps, envs, values\]"):
            load_dataset(arrays)


def test_neorls_index_cuts_episodes():
    steps = np.arange(30.0)[:, None]
    np.savez("logs.npz", obs=steps, next_obs=steps + 1, action=steps / 2, index=[10, 20, 30])
    assert load_dataset("logs.npz").episode_lengths.tolist() == [10, 10, 10]


@pytest.mark.parametrize(
    "success", [[0, 0, 1, 0, 0, 0, 0], [1, 0, 0]], ids=["by step", "by episode"]
)
def test_a_success_array_says_why_each_episode_ended(success):
    steps = np.arange(7.0)
    flags = {"terminals": np.isin(steps, [2, 4]), "timeouts": steps == 6, "success": success}
    data = load_dataset({"observations": steps**2, "actions": steps / 2, **flags})
    assert data.end_reasons.tolist() == ["succeeded", "failed", "cut off"]


def test_a_state_that_is_recorded_after_the_step_meets_the_next_action():
    """Row t holds the state t + 1, to which the action t / 10 led."""
    isaac = {"states/arm": STEPS + 1, "initial_state/arm": STEPS[:1]}
    data = load_dataset(write_demos(DEMO | isaac), observations="states/*")
    np.testing.assert_allclose(data.inputs(slice(None)), STEPS * [1, 0.1])
    assert data.next_observations.ravel().tolist() == [1, 2, 3, 4]

    notes = {"bddl_file_name": "task.bddl", "macros_image_convention": "opengl"}
    libero = write_demos(DEMO | {"robot_states": STEPS + 1, "states": STEPS * [0.05, 1]}, **notes)
    data = load_dataset(libero, observations=["robot_states", "states"])
    np.testing.assert_allclose(data.inputs(slice(None)), STEPS[1:] * [1, 1, 0.1])


def test_alohas_files_are_an_episode_each():
    Path("aloha").mkdir()
    for number in (0, 2, 10):
        joints = {"observations/qpos": STEPS + number, "observations/qvel": -STEPS}
        camera = {"observations/images/top": pictures(range(4))}
        toy.write_hdf5(f"aloha/episode_{number}.hdf5", joints | camera | {"action": STEPS / 10})
    data = load_dataset("aloha")
    assert data.observation_names == ("qpos[0]", "qvel[0]") and data.cameras == ("images/top",)
    assert data.episode_names.tolist() == [0, 2, 10]
    assert data.observations[8:].tolist() == [[10, 0], [11, -1], [12, -2], [13, -3]]


def test_maniskill_has_one_more_observation_than_actions():
    with h5py.File("trajectory.h5", "w") as file:
        for number, succeeds in ((0, True), (1, False)):
            flag = (STEPS[:3, 0] >= 1) & succeeds
            arrays = {"obs/agent/qpos": STEPS + 10 * number, "actions": STEPS[:3] / 10}
            file.create_group(f"traj_{number}").update(
                arrays | {"success": flag, "terminated": flag}
            )
    data = load_dataset("trajectory.h5")
    assert (data.format, data.end_reasons.tolist()) == ("ManiSkill", ["succeeded", "cut off"])
    assert data.observations.ravel().tolist() == [0, 1, 2, 10, 11, 12]
    assert data.next_observations.ravel().tolist() == [1, 2, 3, 11, 12, 13]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda features: features.pop("frame_index"), "has no 'frame_index'"),
        (lambda features: features["action"].update(shape=[3], names=None), r"shape \[3\].*\[1\]"),
    ],
)
def test_a_lerobot_folder_that_is_whole_is_not_called_damaged(tmp_path, change, message):
    path = write_lerobot(tmp_path / "robot", "v2.1") / "meta/info.json"
    info = json.loads(path.read_text())
    change(info["features"])
    path.write_text(json.dumps(info))
    with pytest.raises(LeaseError, match=message) as refusal:
        load_dataset(tmp_path / "robot")
    assert "damaged" not in str(refusal.value)
