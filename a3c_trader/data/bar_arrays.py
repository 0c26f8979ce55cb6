"""A read-only view of bars for loops over thousands of codes.

A DataFrame takes about 30 microseconds to select a column, which exceeds most computations on it.
"""

import copy
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt
import pandas as pd


class ArrayColumn(NamedTuple):
    values: np.ndarray

    def to_numpy(self, dtype: npt.DTypeLike | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype)


class BarArrays:
    """The columns of `bars` as floats. It has only `index`, `len`, `in` and `[name].to_numpy()`."""

    def __init__(self, bars: pd.DataFrame) -> None:
        self.index = bars.index
        values = np.ascontiguousarray(bars.to_numpy(float).T)
        self.arrays = dict(zip(bars.columns.tolist(), values, strict=True))

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def __getitem__(self, name: str) -> ArrayColumn:
        return ArrayColumn(self.arrays[name])


def get_column_values(bars: pd.DataFrame | BarArrays, name: str) -> np.ndarray:
    """Return the numeric column `name` of `bars` without building a Series. Do not modify it."""
    if isinstance(bars, BarArrays):
        return bars.arrays[name]
    return bars._get_column_array(bars.columns.get_loc(name))


def slice_arrays(bars: pd.DataFrame, rows: slice) -> pd.DataFrame:
    """Return `rows` of `bars`, which `view_as_arrays` has returned."""
    view = copy.copy(cast(BarArrays, bars))
    view.index = view.index[rows]
    view.arrays = {name: values[rows] for name, values in view.arrays.items()}
    return cast(pd.DataFrame, view)


def view_as_arrays(bars: pd.DataFrame) -> pd.DataFrame:
    """Return `bars` as `BarArrays`, typed for the functions that read a DataFrame's columns."""
    return cast(pd.DataFrame, BarArrays(bars))
