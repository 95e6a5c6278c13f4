"""The paper's twelve tasks, as one table. Nothing else branches on a task's name."""

from collections.abc import Callable
from dataclasses import dataclass

from lease_envs.base.arrays import Array, namespace
from lease_envs.base.options import check_choice


def hopper_fell(observations: Array) -> Array:
    """Map next observations [N, 11], or a single one, to terminations. NaN counts as a fall."""
    values = observations.T
    upright = (values[0] > 0.7) & (abs(values[1]) < 0.2)
    return ~(upright & (abs(values[1:]) < 100).all(0))


def walker_fell(observations: Array) -> Array:
    height = observations.T[0]
    pitch = observations.T[1]
    return ~((height > 0.8) & (height < 2.0) & (abs(pitch) < 1.0))


def pen_dropped(observations: Array) -> Array:
    return observations.T[26] < 0.075


def never_ends(observations: Array) -> Array:
    return namespace(observations).zeros_like(observations.T[0], dtype=bool)


@dataclass(frozen=True)
class Robot:
    """What the tasks of one simulator share. Limits and reference returns are D4RL's."""

    name: str
    simulator: str
    observation_size: int
    action_size: int
    max_episode_steps: int
    terminated: Callable[[Array], Array]
    random_return: float
    expert_return: float
    segment_length: int
    """The number of steps in a labelled segment, in the paper."""
    expectile: float
    """IQL's expectile, in the paper."""
    seconds_per_step: float = 0.01
    observes_pose: bool = False
    """Whether an observation is enough to draw the robot."""

    def score(self, episode_return: float) -> float:
        """Normalise a return by Eq. 16: 0 for a random policy and 100 for D4RL's expert."""
        span = self.expert_return - self.random_return
        return 100 * (episode_return - self.random_return) / span


@dataclass(frozen=True)
class Selection:
    """One agent's columns of Table II: H, kappa_p and kappa_tau."""

    horizon: int
    min_confidence: float
    max_uncertainty: float


@dataclass(frozen=True)
class Task:
    """One of the paper's twelve tasks.

    Attributes:
        name: Its name, such as `hopper-medium`.
        robot: Its simulator, termination rule and reference returns.
        cql: CQL's rollout length and selection thresholds, from Table II.
        iql: The same for IQL.
        bundled_policies: The shipped policies that the `bundled` source records from, if any.
        d4rl_file: The path of its D4RL file.
        crowd_labels: Whether the paper labels that file with Uni-RLHF's crowd, or by script.
    """

    name: str
    robot: Robot
    cql: Selection
    iql: Selection
    bundled_policies: tuple[str, ...]
    d4rl_file: str
    crowd_labels: bool

    @property
    def default_source(self) -> str:
        """`bundled` if the task has shipped policies, and else `d4rl`."""
        return "bundled" if self.bundled_policies else "d4rl"


_LOCOMOTION = "lease_envs.simulators.locomotion"
_ADROIT = "lease_envs.simulators.adroit"

# fmt: off
HOPPER = Robot("hopper", f"{_LOCOMOTION}:Hopper", 11, 3, 1000, hopper_fell,
               -20.272305, 3234.3, 200, 0.7, 0.008, True)
WALKER = Robot("walker2d", f"{_LOCOMOTION}:Walker2d", 17, 6, 1000, walker_fell,
               1.629008, 4592.3, 200, 0.7, 0.008, True)
CHEETAH = Robot("halfcheetah", f"{_LOCOMOTION}:HalfCheetah", 17, 6, 1000, never_ends,
                -280.178953, 12135.0, 200, 0.7, 0.05, True)
PEN = Robot("pen", f"{_ADROIT}:Pen", 45, 24, 100, pen_dropped,
            96.262799, 3076.8331017826877, 50, 0.8)
DOOR = Robot("door", f"{_ADROIT}:Door", 39, 28, 200, never_ends,
             -56.512833, 2880.5693087298737, 50, 0.8)
HAMMER = Robot("hammer", f"{_ADROIT}:Hammer", 46, 26, 200, never_ends,
               -274.856578, 12794.134825156867, 50, 0.8)

TASKS = {task.name: task for task in (
    Task("hopper-medium", HOPPER, Selection(10, 0.85, 0.05), Selection(10, 0.85, 0.08),
         ("hopper-medium",), "gym_mujoco_v2/hopper_medium-v2.hdf5", True),
    Task("hopper-medium-expert", HOPPER, Selection(100, 0.85, 0.05), Selection(10, 0.85, 0.08),
         ("hopper-medium", "hopper-expert"), "gym_mujoco_v2/hopper_medium_expert-v2.hdf5", True),
    Task("walker2d-medium", WALKER, Selection(10, 0.85, 0.05), Selection(10, 0.75, 0.08),
         ("walker2d-medium",), "gym_mujoco_v2/walker2d_medium-v2.hdf5", True),
    Task("walker2d-medium-expert", WALKER, Selection(10, 0.85, 0.05), Selection(10, 0.85, 0.08),
         ("walker2d-medium", "walker2d-expert"),
         "gym_mujoco_v2/walker2d_medium_expert-v2.hdf5", True),
    Task("halfcheetah-medium", CHEETAH, Selection(10, 0.85, 0.05), Selection(10, 0.85, 0.08),
         ("halfcheetah-medium",), "gym_mujoco_v2/halfcheetah_medium-v2.hdf5", True),
    Task("halfcheetah-medium-expert", CHEETAH,
         Selection(200, 0.85, 0.05), Selection(10, 0.75, 0.08),
         ("halfcheetah-medium", "halfcheetah-expert"),
         "gym_mujoco_v2/halfcheetah_medium_expert-v2.hdf5", True),
    Task("pen-human", PEN, Selection(10, 0.95, 0.05), Selection(10, 0.85, 0.08),
         (), "hand_dapg_v1/pen-human-v1.hdf5", False),
    Task("pen-expert", PEN, Selection(10, 0.90, 0.05), Selection(10, 0.95, 0.08),
         (), "hand_dapg_v1/pen-expert-v1.hdf5", False),
    Task("door-human", DOOR, Selection(10, 0.95, 0.05), Selection(10, 0.90, 0.08),
         (), "hand_dapg_v1/door-human-v1.hdf5", False),
    Task("door-expert", DOOR, Selection(20, 0.95, 0.05), Selection(10, 0.95, 0.08),
         (), "hand_dapg_v1/door-expert-v1.hdf5", False),
    Task("hammer-human", HAMMER, Selection(10, 0.95, 0.05), Selection(10, 0.90, 0.08),
         (), "hand_dapg_v1/hammer-human-v1.hdf5", False),
    Task("hammer-expert", HAMMER, Selection(20, 0.99, 0.05), Selection(10, 0.95, 0.08),
         (), "hand_dapg_v1/hammer-expert-v1.hdf5", False),
)}
"""Every `Task`, by name."""
# fmt: on


def get_task(name: str) -> Task:
    check_choice("task", name, TASKS)
    return TASKS[name]
