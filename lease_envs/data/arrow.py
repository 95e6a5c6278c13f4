"""Arrow's tables as columns of a log. CSV, Parquet, data frames and LeRobot all come through it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.log import Column, optional_module


def arrow(part: str = "") -> Any:
    return optional_module(f"pyarrow.{part}".rstrip("."), "tables")


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _plain(column: Any) -> Any:
    if isinstance(column.type, arrow().BaseExtensionType):
        return column.cast(column.type.storage_type)
    return (
        column.cast(column.type.value_type) if arrow().types.is_dictionary(column.type) else column
    )


def describe(head: Any) -> dict[str, Column]:
    """The columns of a table, from its first rows."""
    columns = {}
    for name, column in zip(head.column_names, map(_plain, head.columns), strict=True):
        shape, column = [], column.drop_null()[:1]
        while _is_list(column.type):
            column = arrow("compute").list_flatten(column[:1])
            shape.append(len(column))
        columns[name] = Column(tuple(shape), column[:0].to_numpy().dtype)
    return columns


def _values(key: str, column: Any, shape: tuple[int, ...]) -> np.ndarray:
    column, compute = _plain(column), arrow("compute")
    if not shape:
        if arrow().types.is_string(column.type):
            column = compute.utf8_trim_whitespace(column)
        return column.to_numpy()
    rows, present = len(column), column.is_valid().to_numpy() if column.null_count else None
    for size in shape:
        if getattr(column.type, "list_size", None) != size:
            sizes = compute.min_max(compute.list_value_length(column)).as_py()
            if {*sizes.values()} != {size}:
                raise LeaseError(
                    f"The rows of {key!r} hold from {sizes['min']} to {sizes['max']} values. "
                    "Give all the same number, or leave it out."
                )
        column = compute.list_flatten(column)
    values = column.to_numpy().reshape(-1, *shape)
    if present is None:
        return np.require(values, requirements="W")
    whole = np.full((rows, *shape), np.nan)
    whole[present] = values
    return whole


def values(table: Any, columns: dict[str, Column], keys: Collection[str]) -> dict[str, np.ndarray]:
    return {key: _values(key, table[key], columns[key].shape) for key in keys}
