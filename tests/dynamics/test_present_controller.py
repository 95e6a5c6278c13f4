"""The linear model of the controller that made the logs."""

import numpy as np
import pytest

from lease_envs import load_dataset
from lease_envs.dynamics.present_controller import present_controller
from tests import plant, wide_plant


def answer_to_higher_levels(data, loops, steps=20):
    """How far the actions have moved from the logged ones, once the levels have read 1 higher."""
    rows = data.episode_starts[:3] + 10
    controller = present_controller(data, rows)
    for step in range(steps):
        readings = data.observations[rows + step].copy()
        readings[:, :loops] += 1
        actions = controller(readings)
    return (actions - data.actions[rows + steps - 1]).mean(axis=0)


def test_it_has_the_gain_and_the_integral_action_of_a_pi_loop():
    integral = np.full((30, 1), 50.0)

    def pi(readings):
        error = readings[:, 1:] - readings[:, :1]
        integral[:] += 0.1 * error
        return integral + 0.5 * error

    data = load_dataset(plant.run(pi), **plant.COLUMNS)
    assert answer_to_higher_levels(data, 1) == pytest.approx([-0.5 - 20 * 0.1], rel=0.06)


def test_it_invents_no_feedback_among_many_collinear_readings():
    columns = {key: value for key, value in wide_plant.columns(6).items() if key != "setpoints"}
    data = load_dataset(wide_plant.logs(6, 22), **columns)
    assert abs(answer_to_higher_levels(data, 6)).max() < 0.2
