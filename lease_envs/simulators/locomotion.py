"""Gymnasium's locomotion robots with the physics and rewards that D4RL's data was made under."""

from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.mujoco.walker2d_v5 import Walker2dEnv
from gymnasium.utils import EzPickle


class _RestoredPhysics(MujocoEnv, EzPickle):
    """Matches MuJoCo 2.0, which weighed a capsule as a cylinder one radius longer.

    Only masses and inertias come from the cylinders; the robot still collides as capsules.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        EzPickle.__init__(self, **kwargs)

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        # Left to the compiler, this deprecated attribute would print a warning and write a log.
        total_mass = spec.compiler.settotalmass
        spec.compiler.settotalmass = -1
        model = spec.compile()
        for geom in spec.geoms:
            if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
                radius, half_length = model.geom_size[geom.id, :2]
                geom.pos = model.geom_pos[geom.id]
                geom.quat = model.geom_quat[geom.id]
                geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
                geom.fromto = np.full(6, np.nan)
                geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
                geom.size = [radius, half_length + radius / 2, 0]
        cylinders = spec.compile()
        if total_mass > 0:
            mujoco.mj_setTotalmass(cylinders, total_mass)
        for field in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
            getattr(model, field)[:] = getattr(cylinders, field)
        model.geom_margin[:] /= 2
        screen = model.vis.global_
        screen.offwidth = max(screen.offwidth, self.width)
        screen.offheight = max(screen.offheight, self.height)
        mujoco.mj_setConst(model, mujoco.MjData(model))  # It leaves that data in another pose.
        return model, mujoco.MjData(model)


class Hopper(_RestoredPhysics, HopperEnv):
    @property
    def healthy_reward(self) -> float:
        """D4RL gives the alive bonus on the falling step too."""
        return self._healthy_reward


class Walker2d(_RestoredPhysics, Walker2dEnv):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model.geom("foot_geom").friction[0] = 0.9

    @property
    def healthy_reward(self) -> float:
        """D4RL gives the alive bonus on the falling step too."""
        return self._healthy_reward


class HalfCheetah(_RestoredPhysics, HalfCheetahEnv):
    pass
