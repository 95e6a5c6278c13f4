"""Segments of a dataset as something to look at."""

from collections.abc import Callable, Sequence
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.tasks.pictures import VIEWS, Renderer, Shape
from lease_envs.tasks.table import Task

Draw = Callable[[np.ndarray], np.ndarray]
"""One observation [O] to an RGB image [height, width, 3] of bytes."""
Frames = Callable[[slice], list[list[Shape]]]


def robot_frames(data: Transitions, task: Task | None) -> Frames | None:
    """What draws the robot in some rows of `data`, if the data holds enough to do so."""
    if task is None:
        return None
    view = VIEWS[task.robot.name]
    if view.placed is None:
        renderer = Renderer(task)

        def run(rows: slice) -> list[list[Shape]]:
            observations = data.observations[rows]
            distances = renderer.advance(observations).cumsum().tolist()
            return [*map(renderer.runner, observations, distances)]

        return run
    states = _logged_states(data.file, ("qpos", view.placed[0]), len(data))
    if states is not None:
        hand = Renderer(task).hand
        return lambda rows: [*map(hand, states[0][rows], states[1][rows])]
    if (recover := view.recover) is None:
        return None
    renderer = Renderer(task)
    return lambda rows: [renderer.hand(*recover(renderer, row)) for row in data.observations[rows]]


def _logged_states(path: Path | None, keys: Sequence[str], steps: int) -> list[np.ndarray] | None:
    """The simulator's states, as D4RL's HDF5 files keep them."""
    if path is None or not h5py.is_hdf5(path):
        return None
    with h5py.File(path, "r") as file:
        found = [file.get(f"infos/{key}") for key in keys]
        whole = all(isinstance(array, h5py.Dataset) and len(array) == steps for array in found)
        return [array[()] for array in found] if whole else None


def draw_image(draw: Draw, observation: np.ndarray) -> Image.Image:
    try:
        frame = np.asarray(draw(observation.copy()))
    except Exception as error:  # The user's function can raise anything.
        raise LeaseError(f"The --draw function failed on an observation: {error!r}.") from error
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise LeaseError(
            f"The --draw function returned {frame.dtype} of shape {frame.shape}. It must return "
            "uint8 of shape (height, width, 3)."
        )
    return Image.fromarray(frame)
