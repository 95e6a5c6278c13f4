"""Array helpers that let one forward pass run on NumPy arrays and on torch tensors.

A model is a frozen dataclass of arrays. Training fills it with tensors. An env that steps one state
at a time fills it with NumPy arrays, which avoids importing torch and its overhead on every call.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""
Arrays = dict[str, np.ndarray]
"""The contents of one safetensors file."""
Model = TypeVar("Model", bound=Any)


def namespace(x: Array) -> Any:
    """Return the module that operates on `x`: NumPy, torch, or the graph of an ONNX trace."""
    if isinstance(x, np.ndarray):
        return np
    return x.operations if hasattr(x, "operations") else sys.modules["torch"]


def take(x: Array, columns: list[int]) -> Array:
    """Return `x[:, columns]`. Adjacent columns are taken as a slice, which is ten times faster."""
    first = columns[0] if columns else 0
    if columns == [*range(first, first + len(columns))]:
        return x[:, first : first + len(columns)]
    return x[:, columns]


def normal_like(x: Array, rng: Any) -> Array:
    """Draw standard normal values. `rng` is NumPy's for an array, and torch's for a tensor."""
    if isinstance(x, np.ndarray):
        return rng.standard_normal(x.shape, np.float32)
    return namespace(x).randn(x.shape, generator=rng, device=x.device)


def relu(x: Array) -> Array:
    return x.relu() if hasattr(x, "relu") else namespace(x).maximum(x, 0)


def silu(x: Array) -> Array:
    """Apply the SiLU activation. A tensor that needs no gradient is overwritten."""
    xp = namespace(x)
    if hasattr(xp, "nn"):
        return xp.nn.functional.silu(x, inplace=not x.requires_grad)
    half = x * 0.5
    return half * xp.tanh(half) + half  # Unlike exp, tanh cannot overflow.


def clip(x: Array, low: Array, high: Array) -> Array:
    """Clip `x`, and unlike NumPy and torch also replace NaN by `low`."""
    xp = namespace(x)
    if xp is np:
        return np.fmin(np.fmax(x, low), high)
    return x.nan_to_num(-np.inf).clamp(low, high)


def softplus(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return np.logaddexp(x, 0)
    return namespace(x).nn.functional.softplus(x)


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * namespace(x).tanh(0.5 * x)


def forward(
    x: Array, weights: list[Array], biases: list[Array], activation: Callable[[Array], Array]
) -> Array:
    """Run M stacked MLPs, from [N, in] or [M, N, in] to [M, N, out]. The last layer is linear."""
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
    """Initialise weights [M, in, out] and biases [M, 1, out] as `torch.nn.Linear` does."""

    def draw(fan_in: int, *shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, (members, *shape)).astype(np.float32) / fan_in**0.5

    pairs = list(pairwise(sizes))
    return [draw(i, i, o) for i, o in pairs], [draw(i, 1, o) for i, o in pairs]


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation. A constant column gets a deviation of 1."""
    mean, std = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    return mean.astype(np.float32), np.where(std > 1e-7 * abs(mean), std, 1).astype(np.float32)


def ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Fit ridge regression weights [D, T]. `penalty` is relative to the mean squared error."""
    gram = (inputs.T @ inputs).astype(float) + penalty * len(inputs) * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, inputs.T @ targets).astype(np.float32)


def map_arrays(model: Model, convert: Callable[[Array], Array]) -> Model:
    """Return a copy of a model with `convert` applied to each of its arrays."""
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
    """Yield each array under its stored name: its field's, with `.0`, `.1`, ... in a list."""
    for field in fields(model):
        value = getattr(model, field.name)
        if isinstance(value, list):
            yield from ((f"{field.name}.{i}", array) for i, array in enumerate(value))
        elif value is not None:
            yield field.name, value


def arrays_under(part: str, arrays: Arrays) -> Arrays:
    """Return the arrays that are named `part/...`, under the rest of their names."""
    return {k.partition("/")[2]: array for k, array in arrays.items() if k.startswith(f"{part}/")}


def from_named_arrays(kind: type[Model], arrays: dict[str, np.ndarray]) -> Model:
    """Rebuild a model from the arrays that `named_arrays` gave."""

    def value(name: str) -> Array:
        count = sum(key.startswith(f"{name}.") for key in arrays)
        return [arrays[f"{name}.{i}"] for i in range(count)] if count else arrays[name]

    stored = {key.partition(".")[0] for key in arrays}
    # An optional field that was None is not stored.
    wanted = [f.name for f in fields(kind) if f.name in stored or f.default is MISSING]
    return kind(**{name: value(name) for name in wanted})


def chunks(length: int, size: int = 8192) -> Iterator[slice]:
    """Yield slices that cover `length` rows, so that work on them needs little extra memory."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def column_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each column of [N, D]."""
    # NumPy reduces narrow rows slowly, so 64 rows at a time are first laid side by side.
    whole = len(values) // 64 * 64
    width = values.shape[1]
    wide = values[:whole].reshape(-1, 64 * width)
    low, high = wide.min(0, initial=np.inf), wide.max(0, initial=-np.inf)
    low, high = (np.vstack([side.reshape(64, width), values[whole:]]) for side in (low, high))
    return low.min(axis=0), high.max(axis=0)


def squared_distances(x: Array, points: np.ndarray) -> Array:
    """Return the squared Euclidean distances [N, K] from `x` [N, D] to `points` [K, D]."""
    xp = namespace(x)
    own = xp.sum(x * x, axis=1, keepdims=True)
    return xp.maximum(own + x @ (-2 * points.T) + (points * points).sum(1), 0)
