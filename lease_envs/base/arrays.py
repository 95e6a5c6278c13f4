"""What lets one forward pass serve NumPy arrays and torch tensors alike.

A model is a frozen dataclass of arrays. Training gives it tensors; an env stepping one state at a
time gives it NumPy arrays, which spares it torch's import and its cost for each call.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""
Model = TypeVar("Model", bound=Any)


def namespace(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def normal_like(x: Array, rng: Any) -> Array:
    """Standard normal values, from NumPy's generator for an array and torch's for a tensor."""
    if isinstance(x, np.ndarray):
        return rng.standard_normal(x.shape, np.float32)
    return namespace(x).randn(x.shape, generator=rng, device=x.device)


def relu(x: Array) -> Array:
    return np.maximum(x, 0) if isinstance(x, np.ndarray) else x.relu()


def silu(x: Array) -> Array:
    """A tensor that needs no gradient is overwritten."""
    if isinstance(x, np.ndarray):
        half = x * 0.5
        return half * np.tanh(half) + half  # Unlike exp, tanh cannot overflow.
    return namespace(x).nn.functional.silu(x, inplace=not x.requires_grad)


def softplus(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return np.logaddexp(x, 0)
    return namespace(x).nn.functional.softplus(x)


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * namespace(x).tanh(0.5 * x)


def forward(
    x: Array, weights: list[Array], biases: list[Array], activation: Callable[[Array], Array]
) -> Array:
    """M stacked networks: [N, in] or [M, N, in] to [M, N, out]. The last layer is linear."""
    for depth, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = activation(x) if depth else x
        if isinstance(x, np.ndarray):
            x = x @ weight + bias
        else:
            x = bias.baddbmm(x.to(weight.dtype).expand(len(weight), -1, -1), weight)
    return x


def new_layers(
    members: int, sizes: list[int], rng: np.random.Generator
) -> tuple[list[Array], list[Array]]:
    """Weights [M, in, out] and biases [M, 1, out], drawn as `torch.nn.Linear` draws them."""

    def draw(fan_in: int, *shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, (members, *shape)).astype(np.float32) / fan_in**0.5

    pairs = list(pairwise(sizes))
    return [draw(i, i, o) for i, o in pairs], [draw(i, 1, o) for i, o in pairs]


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation of each column. A constant column gets a deviation of 1."""
    mean, std = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    return mean.astype(np.float32), np.where(std > 1e-7 * abs(mean), std, 1).astype(np.float32)


def map_arrays(model: Model, convert: Callable[[Array], Array]) -> Model:
    values = {field.name: getattr(model, field.name) for field in fields(model)}
    return replace(
        model,
        **{
            name: [*map(convert, value)] if isinstance(value, list) else convert(value)
            for name, value in values.items()
            if value is not None
        },
    )


def named_arrays(model: Any) -> Iterator[tuple[str, Array]]:
    """Each array under its stored name: the field's, with `.0`, `.1`, ... for a list."""
    for field in fields(model):
        value = getattr(model, field.name)
        if isinstance(value, list):
            yield from ((f"{field.name}.{i}", array) for i, array in enumerate(value))
        elif value is not None:
            yield field.name, value


def from_named_arrays(kind: type[Model], arrays: dict[str, np.ndarray]) -> Model:
    def value(name: str) -> Array:
        count = sum(key.startswith(f"{name}.") for key in arrays)
        return [arrays[f"{name}.{i}"] for i in range(count)] if count else arrays[name]

    stored = {key.partition(".")[0] for key in arrays}
    # A field with a default may be newer than the file.
    wanted = [f.name for f in fields(kind) if f.name in stored or f.default is MISSING]
    return kind(**{name: value(name) for name in wanted})


def chunks(length: int, size: int = 8192) -> Iterator[slice]:
    """Slices that cover `length` rows, so that work on them needs little extra memory."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def column_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest of each column of [N, D]."""
    # NumPy reduces narrow rows slowly, so 64 rows at a time are first laid side by side.
    whole, width = len(values) // 64 * 64, values.shape[1]
    wide = values[:whole].reshape(-1, 64 * width)
    low, high = wide.min(0, initial=np.inf), wide.max(0, initial=-np.inf)
    low, high = (np.vstack([side.reshape(64, width), values[whole:]]) for side in (low, high))
    return low.min(axis=0), high.max(axis=0)
