"""Reducing a camera to a few channels: the components that vary within episodes, not between them.

Between episodes it is mostly the light and the background that differ, and within one it is the
handled objects. With this projection, thumbnails have done better than a pretrained encoder's
features.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save

from lease_envs.base.arrays import chunks, moments
from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, home, write_atomically
from lease_envs.base.options import check_choice
from lease_envs.data.channels import Channel
from lease_envs.data.transitions import Transitions, spread

SIDE = 28
STRIDE = 10
MAX_FRAMES = 10_000
"""One frame in `STRIDE` is read, or fewer if that would exceed this number."""
COMPONENTS = 128
CHANNELS = 16
PROBES = 16
"""The cache identifies a video by this many of its frames."""

Encode = Callable[[np.ndarray], np.ndarray]
"""Maps pictures, as uint8 [T, H, W, 3], to features [T, D]."""


def thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Shrink pictures, and normalise each one's brightness."""
    small = [Image.fromarray(p).resize((SIDE, SIDE), Image.Resampling.BOX) for p in pictures]
    values = np.array(small, np.float32).reshape(len(small), -1)
    return values / np.maximum(values.mean(axis=1, keepdims=True), 1)


def watched(data: Transitions, camera: str | None, encode: Encode = thumbnails) -> Transitions:
    """Return `data` with the camera's channels after its readings, interpolated between frames."""
    if camera is None:
        return data
    if not data.cameras:
        raise LeaseError("These logs have no camera. Leave out --watch.")
    check_choice("camera", camera, data.cameras)
    rows = _sampled_rows(data)
    patterns = _cached_patterns(data, camera, rows, encode)
    seen = np.column_stack([np.interp(np.arange(len(data)), rows, one) for one in patterns.T])
    following = np.arange(len(data)) + ~(data.terminations | data.truncations)
    added = [Channel(f"{camera}[{index}]", role="exogenous") for index in range(seen.shape[1])]
    return replace(
        data,
        observations=np.hstack([data.observations, seen], dtype=np.float32),
        next_observations=np.hstack([data.next_observations, seen[following]], dtype=np.float32),
        channels=replace(data.channels, readings=(*data.channels.readings, *added), keys={}),
    )


def _sampled_rows(data: Transitions) -> np.ndarray:
    """Choose the frames to read, including the first and the last of every episode."""
    stride = max(STRIDE, -(-len(data) // MAX_FRAMES))
    steps = np.arange(len(data)) - data.episode_starts[data.episode_of_row]
    return np.union1d(np.flatnonzero(steps % stride == 0), data.episode_ends - 1)


def _cached_patterns(
    data: Transitions, camera: str, rows: np.ndarray, encode: Encode
) -> np.ndarray:
    probes = [data.frames(camera, row) for row in rows[spread(len(rows), PROBES)]]
    recipe = encode.__name__, SIDE, COMPONENTS, CHANNELS
    name = fingerprint(data.fingerprint, rows, recipe, *probes)
    path = home() / "cameras" / f"{name}.safetensors"
    if not path.exists():
        episodes = data.episode_of_row[rows]
        own_rows = np.split(rows, np.flatnonzero(np.diff(episodes)) + 1)
        encoded = [
            encode(data.frames(camera, own[part]))
            for own in progress(own_rows, f"Watching {camera}", "episode")
            for part in chunks(len(own), 32)
        ]
        patterns = changing_patterns(np.vstack(encoded), episodes)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, save({"patterns": np.ascontiguousarray(patterns)}))
    return load_file(path)["patterns"]


def changing_patterns(values: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Project [T, D] onto at most `CHANNELS` standardised directions.

    They maximise the variance within `episodes` [T] relative to that between them.
    """
    import torch  # Only a camera needs it.

    from lease_envs.base.devices import seeded

    centred = torch.tensor(values - values.mean(axis=0))
    with seeded(0):
        left, sizes, _ = torch.svd_lowrank(centred, min(COMPONENTS, *centred.shape), niter=3)
    components = (left * sizes).numpy().astype(float)
    firsts, counts = np.unique(episodes, return_index=True, return_counts=True)[1:]
    means = np.repeat(np.add.reduceat(components, firsts) / counts[:, None], counts, axis=0)
    variances, axes = np.linalg.eigh(means.T @ means)
    # Without this shrinkage, directions that happen to be small in these episodes would win.
    whitening = axes / np.sqrt(variances + variances.mean() + 1e-9)
    within = (components - means) @ whitening
    strongest = np.linalg.eigh(within.T @ within)[1][:, ::-1][:, :CHANNELS]
    patterns = components @ whitening @ strongest
    return (patterns / moments(patterns)[1]).astype(np.float32)
