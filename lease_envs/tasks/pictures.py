"""Drawing the tasks' robots as flat shapes, without OpenGL, and calling a user's drawing function.

MuJoCo places the parts, and an orthographic projection flattens them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import mujoco
import numpy as np
from PIL import Image, ImageDraw

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.tasks.simulation import make_simulator
from lease_envs.tasks.table import Task

WIDTH, HEIGHT = 480, 360
BACKGROUND = "#f4f6f9"
_OVERSAMPLE = 2


ROBOT = (52, 110, 190)
FAR_LIMB = (140, 175, 220)
OBJECT = (214, 140, 60)
BODY_COLOURS = {
    "target": (110, 180, 130),  # The pose that the pen should take.
    **dict.fromkeys(("thigh_left", "leg_left", "foot_left"), FAR_LIMB),
}
GROUND, MARK = "#dde2e9", "#9aa5b4"
_GEOM = mujoco.mjtGeom

Draw = Callable[[np.ndarray], np.ndarray]
"""Maps one observation [O] to an RGB image [height, width, 3] of bytes."""


class Shape(NamedTuple):
    """A filled polygon, grown by `radius`. So two points make a capsule, and one a disc."""

    colour: str
    radius: float
    points: list[list[float]]
    """Pixels, from the top left."""


def paint(shapes: list[Shape]) -> np.ndarray:
    """Draw an RGB image [HEIGHT, WIDTH, 3], with later shapes on top."""
    image = Image.new("RGB", (WIDTH * _OVERSAMPLE, HEIGHT * _OVERSAMPLE), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        points = [(x * _OVERSAMPLE, y * _OVERSAMPLE) for x, y in shape.points]
        radius = shape.radius * _OVERSAMPLE
        if len(points) > 2:
            pen.polygon(points, shape.colour)
        if radius:
            pen.line([*points, points[0]], shape.colour, round(2 * radius))
            for point in points:
                pen.circle(point, radius, shape.colour)
    return np.array(image.reduce(_OVERSAMPLE))


@dataclass(frozen=True)
class View:
    centre: tuple[float, float, float]
    metres: float
    """The height of the picture."""
    azimuth: float = 0
    elevation: float = 0
    placed: tuple[str, str, str] | None = None
    """For a hand: the logged key, the model's field and the body that differ between episodes.
    None for a robot that is drawn from its observations."""
    recover: Callable[["Renderer", np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    """Recovers a hand's simulator state from an observation, if that is possible."""


VIEWS = {
    "hopper": View((0, 0, 0.85), 2.3),
    "walker2d": View((0, 0, 0.85), 2.3),
    "halfcheetah": View((0, 0, 0.6), 1.9),
    "pen": View((0, -0.17, 0.22), 0.36, 0.9, 0.7, ("desired_orien", "body_quat", "target")),
    "door": View(
        (-0.1, 0.05, 0.24),
        0.95,
        0.9,
        0.45,
        ("door_body_pos", "body_pos", "frame"),
        lambda renderer, observation: renderer.door_state(observation),
    ),
    "hammer": View((0, -0.15, 0.15), 0.6, 0.5, 0.6, ("board_pos", "body_pos", "nail_board")),
}


def _colour(rgb: tuple[int, int, int], light: float = 1.0) -> str:
    return "#" + bytes(round(value * light) for value in rgb).hex()


class Renderer:
    """Draws one task's robot. Not for use by two threads at once."""

    def __init__(self, task: Task) -> None:
        env: Any = make_simulator(task.name).unwrapped
        self._model = env.model
        self._data = env.data
        self._robot = task.robot
        self.view = view = VIEWS[task.robot.name]
        a = view.azimuth
        e = view.elevation
        right = np.array([np.cos(a), np.sin(a), 0])
        ahead = np.array([-np.sin(a), np.cos(a), 0])
        away = np.cos(e) * ahead - np.sin(e) * np.array([0, 0, 1])
        self._scale = HEIGHT / view.metres
        self._camera = np.array([right, np.cross(away, right), away]) * self._scale
        solid = (_GEOM.mjGEOM_CAPSULE, _GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_SPHERE, _GEOM.mjGEOM_BOX)
        model = self._model
        drawn = np.isin(model.geom_type, np.array(solid, int)) & (model.geom_bodyid > 0)
        self._colours = {}
        for geom in np.flatnonzero(drawn).tolist():
            body = model.body(model.geom_bodyid[geom])
            own = model.body(body.rootid[0]).name in ("torso", "forearm")
            if body.name != "table" and body.mocapid[0] < 0:
                self._colours[geom] = BODY_COLOURS.get(body.name, ROBOT if own else OBJECT)

    def advance(self, observations: np.ndarray) -> np.ndarray:
        """Return how far the robot moves in each step. Its observations hold its speed but not its
        position."""
        return observations[..., self._model.nq - 1] * self._robot.seconds_per_step

    def runner(self, observation: np.ndarray, distance: float) -> list[Shape]:
        """Draw a locomotion robot in the middle, over ground that has moved by `distance`."""
        self._data.qpos[:] = 0, *observation[: self._model.nq - 1]
        floor = HEIGHT / 2 + self.view.centre[2] * self._scale
        ground = Shape(GROUND, 0, [[0, floor], [WIDTH, floor], [WIDTH, HEIGHT], [0, HEIGHT]])
        spacing = self._scale  # A mark every metre.
        marks = np.arange(-distance * self._scale % spacing - spacing, WIDTH + spacing, spacing)
        lines = [
            Shape(MARK, 1.5, [[x, floor + 2], [x, floor + 18]]) for x in marks.round(1).tolist()
        ]
        return [ground, *lines, *self._parts()]

    def picture(self, observation: np.ndarray, distance: float) -> np.ndarray:
        return paint(self.runner(observation, distance))

    def hand(self, positions: np.ndarray, placement: np.ndarray) -> list[Shape]:
        """Draw an Adroit scene, from the simulator's `qpos` and the value of `view.placed`."""
        assert self.view.placed is not None
        _, field, body = self.view.placed
        getattr(self._model, field)[self._model.body(body).id] = placement
        self._data.qpos[:] = positions
        return self._parts()

    def door_state(self, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Recover the arguments of `hand` from the door task's observation.

        That lacks the arm's slide and the door's position, but holds where they put the palm and
        the handle.
        """
        model = self._model
        data = self._data
        data.qpos[:] = 0, *observation[:27], observation[28], observation[27]
        mujoco.mj_kinematics(model, data)
        slide = (observation[29:32] - data.site("S_grasp").xpos) @ data.xaxis[0]
        place = model.body("frame").pos + observation[32:35] - data.site("S_handle").xpos
        return np.array([slide, *data.qpos[1:]]), place

    def _parts(self) -> list[Shape]:
        mujoco.mj_kinematics(self._model, self._data)
        centres = (self._data.geom_xpos - self.view.centre) @ self._camera.T
        centres += WIDTH / 2, HEIGHT / 2, 0
        axes = self._camera @ self._data.geom_xmat.reshape(-1, 3, 3)
        # Far parts first. In a side view all are as far, and the later (left) leg goes behind.
        order = sorted(self._colours, key=lambda g: (-round(centres[g, 2]), -g))
        return [shape for g in order for shape in self._shapes(g, centres[g], axes[g].T)]

    def _shapes(self, geom: int, centre: np.ndarray, axes: np.ndarray) -> Iterator[Shape]:
        """`axes` holds the part's three unit vectors as the camera sees them."""
        kind = self._model.geom_type[geom]
        size = self._model.geom_size[geom]
        rgb = self._colours[geom]

        def pixels(offsets: np.ndarray) -> list[list[float]]:
            return (centre + offsets)[:, :2].round(1).tolist()

        if kind == _GEOM.mjGEOM_BOX:
            corners = np.array([[1, 1, 1], [1, 1, -1], [1, -1, -1], [1, -1, 1]])
            for axis, side in product(range(3), (-1, 1)):
                if (facing := -side * axes[axis, 2] / self._scale) > 0:
                    face = np.roll(corners * [side, 1, 1], axis, axis=1) * size
                    yield Shape(_colour(rgb, 0.7 + 0.3 * facing), 0, pixels(face @ axes))
            return
        half = 0 if kind == _GEOM.mjGEOM_SPHERE else size[1]
        if kind == _GEOM.mjGEOM_CYLINDER:  # The round ends must not make it longer.
            half = max(half - size[0], 0)
        ends = pixels(np.outer([-half, half], axes[2]))
        radius = round(size[0] * self._scale, 1)
        yield Shape(_colour(rgb, 0.6), radius, ends)
        yield Shape(_colour(rgb), max(radius - 1, 0.5), ends)


Frames = Callable[[slice], list[list[Shape]]]


def robot_frames(data: Transitions, task: Task | None) -> Frames | None:
    """Return a function that draws the robot in some rows of `data`, if the data holds enough for
    that."""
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
    """Read the simulator's states from one of D4RL's HDF5 files."""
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
