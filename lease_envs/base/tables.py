"""Writing named columns as a CSV or Parquet file."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from lease_envs.base.arrays import chunks
from lease_envs.base.files import draft_file
from lease_envs.base.text import escape_formula


def _cells(values: np.ndarray) -> list[str]:
    cells = values.astype(str).tolist()
    return [*map(escape_formula, cells)] if values.dtype.kind == "U" else cells


def write_table(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write Parquet if the name ends in .parquet, and CSV otherwise."""
    with draft_file(path) as file:
        if path.suffix.lower() == ".parquet":
            pyarrow.parquet.write_table(pyarrow.table(columns), file)
            return
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(columns)
        for rows in chunks(max(map(len, columns.values()))):
            writer.writerows(zip(*(_cells(c[rows]) for c in columns.values()), strict=True))
        text.detach()
