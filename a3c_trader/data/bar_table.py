"""The table that cleaning works on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks


@dataclass(eq=False)
class BarTable:
    """NumPy columns that share a date index. Columns may share memory, so replace them whole.

    A DataFrame's column access costs more than the arithmetic on a whole ticker's bars.
    """

    columns: dict[str, np.ndarray]
    index: pd.DatetimeIndex

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> BarTable:
        return cls({name: column.to_numpy() for name, column in frame.items()}, frame.index)

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self.columns[name] = values

    def select_rows(self, rows: slice | np.ndarray) -> BarTable:
        return BarTable(
            {name: values[rows] for name, values in self.columns.items()}, self.index[rows]
        )

    def select_columns(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return those of the columns `names` that exist."""
        return {name: self.columns[name] for name in names if name in self.columns}

    def to_frame(self) -> pd.DataFrame:
        return build_frame(self.columns, self.index)


def build_frame(columns: Mapping[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
    """Return a DataFrame of copies of `columns`, five times faster than its constructor."""
    arrays = list(columns.values())
    indices_by_dtype: dict[np.dtype, list[int]] = {}
    for column_index, values in enumerate(arrays):
        indices_by_dtype.setdefault(values.dtype, []).append(column_index)
    blocks = [
        (np.array([arrays[column_index] for column_index in indices]), np.array(indices))
        for indices in indices_by_dtype.values()
    ]
    return create_dataframe_from_blocks(blocks, index, get_column_index(tuple(columns)).view())


@lru_cache(maxsize=64)
def get_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)
