"""Converting rows of a dataset to the clips that static/player.js plays."""

import base64
import io
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from PIL import Image

from lease_envs.apps.player.panels import USUAL_PANELS, channels, panels, titled
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import check_choice
from lease_envs.data.transitions import Transitions
from lease_envs.tasks import pictures
from lease_envs.tasks.pictures import Draw, Frames, draw_image, robot_frames
from lease_envs.tasks.table import Task

STATIC = Path(__file__).with_name("static")
MAX_PICTURES = 400
"""A longer clip shows this many of its steps."""
STEPS_A_SECOND = 30
MAX_POINTS = 2000
"""A longer clip plots this many of its steps."""
_DECODED_AT_ONCE = 100
NOT_THE_PICTURE = "The reward sees only the logged channels, not the picture."


class Playback(TypedDict):
    """One clip, as the player takes it."""

    title: str
    place: str
    length: int
    values: list[list[float]]
    """[O + A, length], or `MAX_POINTS` evenly spaced steps of a longer clip."""
    baseline: NotRequired[list[list[float]]]
    """Another episode's values, to draw in the same plots."""
    baselineLength: NotRequired[int]
    opened: NotRequired[list[int]]
    """The columns to plot first for this clip, whatever else is shown."""
    images: NotRequired[list[str]]
    shapes: NotRequired[list[list[pictures.Shape]]]
    missing: NotRequired[str]
    """Why this clip has no picture, though others may."""


def place(data: Transitions, row: int) -> str:
    episode, step = data.place(row)
    return f"episode {episode}, from step {step}"


def spread_steps(length: int, most: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


class Viewer:
    """Shows the user's drawing, or else a logged camera, or else the task's robot."""

    def __init__(
        self,
        data: Transitions,
        task: Task | None = None,
        chosen_channels: Sequence[str] = (),
        *,
        main: Sequence[int] = (),
        camera: str | None = None,
        draw: Draw | None = None,
        width: int = 640,
        max_pictures: int = MAX_PICTURES,
    ) -> None:
        """`main` holds the inputs to plot if none are chosen. Images are shrunk to `width`."""
        self.data = data
        count = USUAL_PANELS // 2 if data.cameras or task or draw else USUAL_PANELS
        self.panels = panels(data, chosen_channels, main, count)
        self.titled = titled(data.channels, self.panels)
        """The channels, under the titles that the user has given them."""
        if camera is not None:
            if draw is not None or not data.cameras:
                raise LeaseError("--camera needs logs with a camera, and no --draw. Leave it out.")
            check_choice("camera", camera, data.cameras)
        self.cameras = () if draw else data.cameras
        self.camera = camera or next(iter(self.cameras), None)
        self._draw = draw
        self._task = task
        self._width = width
        self._max_pictures = max_pictures
        self._lock = threading.Lock()
        self._robot: Frames | None = None
        self.note = NOT_THE_PICTURE if self.camera else ""
        if draw is not None:
            draw_image(draw, data.observations[0])
        elif self.camera is None:
            self._robot, self.note = _find_robot(data, task)

    @property
    def has_images(self) -> bool:
        return bool(self._draw or self.camera)

    @property
    def has_pictures(self) -> bool:
        return self.has_images or self._robot is not None

    def without_video(self, note: str) -> None:
        """Give up the present camera for the next one, if there is any, and say why."""
        self.cameras = tuple(camera for camera in self.cameras if camera != self.camera)
        self.camera = next(iter(self.cameras), None)
        self.note = note

    def setup(self) -> dict[str, object]:
        return {
            "channels": [*map(asdict, channels(self.data, self.titled))],
            "overview": self.data.channels.is_plant and not self.has_pictures,
            "panels": [*map(asdict, self.panels)],
            "seconds": self.data.rate and 1 / self.data.rate,
            "pictures": self.has_pictures,
            "note": self.note,
            "cameras": self.cameras,
            "camera": self.camera,
            "rate": self.data.rate if self.camera and self.data.rate else STEPS_A_SECOND,
            "canvas": [pictures.WIDTH, pictures.HEIGHT, pictures.BACKGROUND],
        }

    def plots(self, title: str, start: int, length: int) -> Playback:
        values = self.data.inputs(start + spread_steps(length, MAX_POINTS)).T.tolist()
        return Playback(title=title, place=place(self.data, start), length=length, values=values)

    def clip(self, title: str, start: int, length: int, camera: str | None = None) -> Playback:
        """Make a clip with pictures. If they fail, it keeps its plots and says why."""
        clip = self.plots(title, start, length)
        camera = camera or self.camera
        steps = spread_steps(length, self._max_pictures)
        rows = start + steps
        try:
            # Neither a renderer nor a user's function can be expected to be safe in threads.
            with self._lock:
                if (draw := self._draw) is not None:
                    drawn = (draw_image(draw, row) for row in self.data.observations[rows])
                    clip["images"] = self._addresses(drawn)
                elif camera is not None:
                    parts = np.split(rows, range(_DECODED_AT_ONCE, len(rows), _DECODED_AT_ONCE))
                    frames = (frame for part in parts for frame in self.data.frames(camera, part))
                    clip["images"] = self._addresses(map(Image.fromarray, frames))
                elif self._robot is not None:
                    shapes = self._robot(slice(start, start + length))
                    clip["shapes"] = [shapes[step] for step in steps]
        except (LeaseError, OSError) as error:
            clip["missing"] = str(error)
        return clip

    def unlogged(self, title: str, steps: np.ndarray) -> Playback:
        """Make a clip from readings and actions side by side [L, O + A] that are not in the
        logs."""
        readings, actions = np.split(steps, [self.data.observations.shape[1]], axis=1)
        last = np.arange(len(steps)) == len(steps) - 1
        episode = Transitions(
            observations=readings,
            actions=actions,
            next_observations=readings,
            terminations=np.zeros(len(steps), bool),
            truncations=last,
            has_next=~last,
            channels=self.data.channels,
        )
        with self._lock:
            clip = Viewer(episode, self._task, ["0"], draw=self._draw).clip(title, 0, len(steps))
        clip["place"] = ""
        return clip

    def _addresses(self, images: Iterable[Image.Image]) -> list[str]:
        found = []
        for image in images:
            image.thumbnail((self._width, self._width), Image.Resampling.BILINEAR)
            image.save(content := io.BytesIO(), "JPEG", quality=80)
            found.append("data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode())
        return found


def _find_robot(data: Transitions, task: Task | None) -> tuple[Frames | None, str]:
    """Return the function that draws the robot, or a note on why there is none."""
    if task is None:
        return None, ""
    try:
        frames = robot_frames(data, task)
    except LeaseError as error:
        return None, f"No picture. {error}"
    lacking = (
        f"No picture: drawing {task.name} needs the simulator's state, which only an HDF5 file "
        "with D4RL's infos/qpos holds."
    )
    return frames, "" if frames else lacking
