import gymnasium
import h5py
import imageio.v3 as imageio
import numpy as np
import pytest
from gymnasium.wrappers import RecordVideo

from lease_envs import LeaseError, ModelEnv, load_dataset
from lease_envs.tasks.pictures import HEIGHT, WIDTH, Renderer, paint, robot_frames
from lease_envs.tasks.table import TASKS


def robot_pixels(image):
    return np.argwhere(image[..., 2].astype(int) - image[..., 0] > 60)


def test_a_hopper_is_drawn_at_its_height():
    renderer = Renderer(TASKS["hopper-medium"])
    for height in (1.25, 1.5):
        top = robot_pixels(renderer.picture(height * np.eye(11)[0], 0))[:, 0].min()
        # The torso reaches 0.25 m above its centre; 2.3 m fill the picture, around 0.85 m.
        assert top == pytest.approx(HEIGHT / 2 - (height + 0.25 - 0.85) * HEIGHT / 2.3, abs=2)


@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("halfcheetah-medium", "halfcheetah_medium-v2"),
        *((f"{robot}-expert", f"{robot}-expert-v1") for robot in ("pen", "door", "hammer")),
    ],
)
def test_real_episodes_are_drawn_in_view_and_moving(shared, task, file):
    frames = robot_frames(load_dataset(shared / f"d4rl-slices/{file}.hdf5"), TASKS[task])
    first, *_, last = (paint(shapes) for shapes in frames(slice(0, 40)))
    assert first.shape == (HEIGHT, WIDTH, 3) and (first != last).mean() > 0.005
    assert abs(robot_pixels(last).mean(axis=0) / (HEIGHT, WIDTH) - 0.5).max() < 0.3


def test_the_doors_scene_follows_from_its_observations(shared):
    renderer = Renderer(TASKS["door-human"])
    with h5py.File(shared / "d4rl-slices/door-human-v1.hdf5") as file:
        joints, places = zip(*map(renderer.door_state, file["observations"][()]), strict=True)
        np.testing.assert_allclose(joints, file["infos/qpos"], atol=0.005)
        np.testing.assert_allclose(places, file["infos/door_body_pos"], atol=0.005)


def test_record_video_works_on_the_model_env(builds, tmp_path):
    with RecordVideo(gymnasium.make("LEASE-hop-v0", render_mode="rgb_array"), "videos") as env:
        env.reset(seed=0)
        for _ in range(9):
            env.step(np.zeros(3))
    video = imageio.imread(tmp_path / "videos/rl-video-episode-0.mp4", plugin="FFMPEG")
    assert video.shape[1:] == (HEIGHT, WIDTH, 3) and len(video) >= 9
    assert len(robot_pixels(video[-1])) > 1000
    with pytest.raises(LeaseError, match="can be drawn"):
        ModelEnv("toy", render_mode="rgb_array").render()
