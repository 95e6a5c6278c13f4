"""A picture as flat shapes, which the labelling page paints on a canvas and Pillow paints here."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 480, 360
BACKGROUND = "#f4f6f9"
_OVERSAMPLE = 2


class Shape(NamedTuple):
    """A filled polygon, grown by `radius`. So two points make a capsule, and one a disc."""

    colour: str
    radius: float
    points: list[list[float]]
    """Pixels, from the top left."""


def paint(shapes: list[Shape]) -> np.ndarray:
    """An RGB image [HEIGHT, WIDTH, 3], with later shapes on top."""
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
