"""Recognising people's demonstrations, and the contacts that a model cannot learn from them."""

import numpy as np

from lease_envs.data.transitions import Transitions

HUMAN_AUTOCORRELATION = 0.72
"""People's demonstrations have had 0.8 to 1, and noisy controllers' logs under 0.65."""
CONTACT_FACTOR = 2.0
"""With contacts, the size of a model's error typically differs from its usual by this factor."""
FORGIVING = (
    "These logs look like demonstrations of a task with contacts. They show few mistakes, so the "
    "model lets a poor move succeed too, and cannot compare policies. Only a real trial can: see "
    "`lease evaluate --trial`."
)


def residual_autocorrelation(data: Transitions) -> float:
    """Return the lag-1 autocorrelation of the action residuals, as the median over actions.

    The residuals are those of a ridge regression on random Fourier features of the readings. It is
    fitted to one half of the logs and applied to the other.
    """
    rng = np.random.default_rng(0)
    rows = data.spread_rows(10_000)
    rows = rows[data.ages[rows] > 0]
    if len(rows) < 100:
        return 0.0
    steps = np.stack([rows, rows - 1])
    inputs = data.with_past(0).standardised(data.readings[steps])
    frequencies = rng.standard_normal((inputs.shape[2], 256)) / inputs.shape[2] ** 0.5
    inputs = np.dstack([inputs, np.cos(inputs @ frequencies + rng.uniform(0, 2 * np.pi, 256))])
    actions = data.actions[steps] - data.actions[rows].mean(axis=0)
    half = len(rows) // 2
    seen = inputs[0, :half]
    gram = seen.T @ seen + 1e-4 * half * np.eye(seen.shape[1])
    weights = np.linalg.solve(gram, seen.T @ actions[0, :half])
    now, before = actions[:, half:] - inputs[:, half:] @ weights
    # A correlation from signs alone, so that a few shaky episodes do not decide.
    return float(np.median(np.sin(np.pi / 2 * np.sign(now * before).mean(axis=0))))


def shows_contacts(log_variances: np.ndarray) -> bool:
    """Return whether a model's log-variances [M, N, P] on the logs are those of contacts.

    Sensor noise and disturbances have about one size. An object that is only sometimes touched is
    predicted exactly at some steps, and poorly at others.
    """
    log_deviations = log_variances.mean(axis=0) / 2
    return bool(log_deviations.std(axis=0).max() > np.log(CONTACT_FACTOR))
