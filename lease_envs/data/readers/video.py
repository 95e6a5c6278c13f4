"""Logged pictures, decoded when they are asked for and never kept."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError, optional_module
from lease_envs.data.readers.log import refuse_lfs_pointer
from lease_envs.data.transitions import Frames

PartFrames = Callable[[int, np.ndarray], np.ndarray]
"""Maps an episode's or a file's index, and rows within it, to their pictures."""
_SEEK_PAST = 60
"""Further ahead than this many frames, seeking is quicker than decoding on."""


def by_part(lengths: Sequence[int], frames: PartFrames) -> Frames:
    """Make one camera from parts that are laid end to end. `lengths` may be filled in later."""
    return partial(_across_parts, lengths, frames)


def _across_parts(lengths: Sequence[int], frames: PartFrames, rows: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *lengths])
    parts = np.searchsorted(starts, rows, side="right") - 1
    pictures: dict[int, np.ndarray] = {}
    for part in np.unique(parts):
        asked = np.unique(rows[parts == part])
        try:
            pictures.update(zip(asked, frames(int(part), asked - starts[part]), strict=True))
        except (OSError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise LeaseError(f"The pictures of these steps cannot be read ({error}).") from error
    if len({picture.shape for picture in pictures.values()}) > 1:
        raise LeaseError("These steps' pictures differ in size. Ask for one episode at a time.")
    return np.stack([pictures[row] for row in rows])


def as_rgb(images: np.ndarray) -> np.ndarray:
    """Convert grey or colour images, in bytes or floats and in either axis order, to uint8 [T, H,
    W, 3]."""
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[-1] > 4:
        images = np.moveaxis(images, 1, -1)
    if images.dtype != np.uint8:
        images = np.nan_to_num(images.astype(np.float32))
        peak = images.max()
        images = images * (255 if peak <= 1 else 1 if peak <= 255 else 255 / peak)
        images = images.round().clip(0, 255).astype(np.uint8)
    colours = [0, 1, 2] if images.shape[-1] >= 3 else [0, 0, 0]
    return np.ascontiguousarray(images[..., colours])


def array_frames(array: Any, rows: np.ndarray) -> np.ndarray:
    """Read ascending rows of an array that loads from its file only what is indexed."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return as_rgb(np.concatenate([array[int(run[0]) : int(run[-1]) + 1] for run in runs]))


def encoded_frames(files: Iterable[bytes]) -> np.ndarray:
    """Decode JPEG or PNG files that are in memory."""
    from PIL import Image

    opened = (Image.open(io.BytesIO(file), formats=("JPEG", "PNG")) for file in files)
    # Pillow would turn every depth over 255 white.
    pictures = [image if image.mode[0] in "IF" else image.convert("RGB") for image in opened]
    return as_rgb(np.stack([*map(np.asarray, pictures)]))


def movie_frames(path: Path, numbers: np.ndarray, rate: float) -> np.ndarray:
    """Decode the frames with these ascending numbers, where frame k is shown at k / `rate`."""
    if not path.is_file():
        raise LeaseError(f"This episode's video is missing. Download it to {path}.")
    refuse_lfs_pointer(path)
    av = optional_module("av", "video")
    pictures = []
    try:
        with path.open("rb") as file, av.open(file) as movie:
            shown = None
            for number in numbers:
                if shown is None or number - shown > _SEEK_PAST:
                    decoded = _decoded_from(movie, int(number), rate)
                shown, frame = next((x for x in decoded if x[0] >= number), (None, None))
                if frame is None or shown != number:
                    raise LeaseError(f"{path} has no frame {number}. Download it again.")
                is_deep = frame.format.name.startswith("gray1")
                pictures.append(frame.to_ndarray(format="gray16le" if is_deep else "rgb24"))
    except av.FFmpegError as error:
        raise LeaseError(f"Cannot decode {path} ({error}). Download it again.") from error
    return as_rgb(np.stack([*map(np.asarray, pictures)]))


def _decoded_from(movie: Any, number: int, rate: float) -> Iterator[tuple[int, Any]]:
    """Yield numbered frames, starting at `number` or before it.

    In HEVC the frames just before a key frame need the previous key frame. So a seek can land too
    late, and is then repeated further back.
    """
    stream = movie.streams.video[0]
    origin = stream.start_time or 0
    back = 0
    while True:
        movie.seek(origin + int((number - back) / rate / stream.time_base), stream=stream)
        frames = movie.decode(stream)
        numbered = ((round((f.pts - origin) * stream.time_base * rate), f) for f in frames)
        first = [*islice(numbered, 1)]
        if back > number or (first and first[0][0] <= number):
            return chain(first, numbered)
        back = 2 * back + 8
