"""Nothing but behaviour may tell a check's imagined side from its logged one."""

import numpy as np
import pytest
from scipy.stats import binomtest

import lease_envs
from lease_envs.evaluation.sensors import Sensor
from lease_envs.feedback.imagined import IMAGINED, LOGGED
from lease_envs.runs.evaluation import new_check
from tests import plant

EPISODES = np.zeros(4000, int)
WANDERING = 20 + np.cumsum(np.random.default_rng(0).normal(0, 0.2, 4000))


def controller(readings):
    return 50 + 1.5 * (readings[:, 1:2] - readings[:, :1]) + 0.6 * (readings[:, 1:2] - 50)


def converted(level):
    """A converter's steps, written to two decimals."""
    return ((level.astype(float) / 0.3223).round() * 0.3223).round(2)


def recorded_logs():
    """The controller sees the converter. There is also a contact, and a slow analyser."""

    def sensing(readings):
        return controller(np.c_[converted(readings[:, 0]), readings[:, 1]])

    logs = plant.run(sensing, runs=54, steps=80, delay=1)
    logs["PV"] = converted(logs["PV"].astype("f"))
    logs["High"] = 2.5 * (logs["PV"] > 55)
    analysed = logs["PV"] / 7 + np.random.default_rng(0).normal(0, 0.01, len(logs))
    logs["Analyser"] = analysed.where(logs.index % 5 == 0).ffill()
    logs["Valve"] = logs["Valve"].round(1)
    return logs


def recorded(sensor, values, logged):
    found = [values[:1]]
    for step in range(1, len(values)):
        ages = step - sensor.phases(logged[None])
        found.append(sensor.next_record(values[step : step + 1], found[-1], ages))
    return np.concatenate(found)


def appearance(steps):
    """Each channel's repeats, distinct values, smallest move, decimals and noise."""
    moves = abs(np.diff(steps, axis=0))
    return np.concatenate(
        [
            (moves == 0).mean(axis=0),
            [len(np.unique(column)) / len(column) for column in steps.T],
            np.where(moves > 0, moves, 1).min(axis=0),
            np.isclose(steps, steps.round(2), rtol=0, atol=2e-5).mean(axis=0),
            np.median(abs(np.diff(steps, 2, axis=0)), axis=0),
        ]
    )


def told_apart(check):
    """In how many pairs a logistic regression, fitted to the others, finds the imagined side."""
    sides = [
        [appearance(check.pairs.episode(pair, side)) for pair in range(len(check.pairs))]
        for side in (IMAGINED, LOGGED)
    ]
    contrasts = np.subtract(*sides) / (np.vstack(sides).std(axis=0) + 1e-6)
    right = 0.0
    for pair, contrast in enumerate(contrasts):
        others = np.delete(contrasts, pair, axis=0)
        weights = np.zeros(len(contrast))
        for _ in range(100):
            weights += others.T @ (1 / (1 + np.exp(others @ weights))) / len(others) - weights / 50
        right += (1 + np.sign(contrast @ weights)) / 2
    return round(right)


def test_a_classifier_cannot_tell_the_logging_controller_from_its_logs(monkeypatch):
    columns = plant.COLUMNS | {"observations": ["PV", "SP", "High", "Analyser"]}
    options = columns | plant.SMALL | {"setpoints": "PV=SP", "exogenous": "SP", "memory": 5}
    build = lease_envs.build("tank", recorded_logs(), teacher=plant.near_setpoint, **options)
    check = new_check(build, controller, 0, "cpu")
    assert binomtest(told_apart(check), 54, alternative="greater").pvalue > 0.01
    assert {*check.pairs.steps[:, IMAGINED, :, 2].ravel()} == {0, 2.5}
    monkeypatch.setattr(Sensor, "of_reading", lambda *_: Sensor())
    assert told_apart(new_check(build, controller, 0, "cpu")) >= 52


@pytest.mark.parametrize("step", [0.001, 0.1, 0.3223, 2])
def test_values_fall_on_the_sensors_steps_also_beyond_the_logged_range(step):
    logged = np.float32((WANDERING / step).round() * step)
    wanted = np.float32([20.04, logged.max() + 1.234])
    found = Sensor.of_reading(logged, EPISODES).rounded(wanted)
    np.testing.assert_allclose(found, (wanted / step).round() * step, rtol=0, atol=step / 20)


def test_a_continuous_signal_and_a_controllers_few_choices_stay_as_they_are():
    imagined = np.float32([20.123456, 20.123501, 48])
    for sensor in (
        Sensor.of_reading(WANDERING.astype("f"), EPISODES),
        Sensor.of_action(np.resize(np.float32([0, 25, 50, 100]), 4000)),
    ):
        np.testing.assert_allclose(recorded(sensor, imagined, imagined), imagined, atol=1e-5)


def test_a_slow_sensor_holds_in_step_with_the_logs_and_a_deadband_waits_for_a_change():
    slow = WANDERING[(np.arange(4000) + 2) // 4 * 4 - 4]
    ramp = 20 + np.arange(8.0)
    assert recorded(Sensor.of_reading(slow, EPISODES), ramp, slow).tolist() == [
        20,
        20,
        22,
        22,
        22,
        22,
        26,
        26,
    ]
    held = WANDERING.copy()
    for step in range(1, len(held)):
        held[step] = held[step] if abs(held[step] - held[step - 1]) > 0.5 else held[step - 1]
    found = recorded(Sensor.of_reading(held, EPISODES), 20 + np.arange(6) * 0.2, held)
    np.testing.assert_allclose(found, [20, 20, 20, 20.6, 20.6, 20.6])
