"""The LSTM's input sequences: training segments, and calendar-aligned sequences for inference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SEQUENCE_BARS = 32  # in an inference sequence, after its warm-up
MIN_SEGMENT_COUNT = 64


class SegmentSampler:
    """Cursors spaced evenly over the training segments, which minimizes overlap within a batch."""

    def __init__(
        self,
        row_ranges: Sequence[range],
        max_segment_count: int,
        segment_length: int,
        rng: np.random.Generator,
    ) -> None:
        # Each segment needs one more bar to bootstrap from.
        last_start_rows = [rows.stop - segment_length - 1 for rows in row_ranges]
        self.start_rows = np.concatenate(
            [
                np.r_[rows.start : last_start_row : segment_length, last_start_row]
                for rows, last_start_row in zip(row_ranges, last_start_rows, strict=True)
            ]
        )
        self.segment_length = segment_length
        start_count = len(self.start_rows)
        cursor_count = min(max_segment_count, max(start_count, MIN_SEGMENT_COUNT))
        cursor_offsets = (np.arange(cursor_count) + rng.random()) * start_count / cursor_count
        self.cursors = cursor_offsets.astype(int) + rng.integers(start_count)

    def advance_cursors(self) -> np.ndarray:
        """Move every cursor to its next segment, and return those segments' first rows."""
        self.cursors = (self.cursors + 1) % len(self.start_rows)
        return self.start_rows[self.cursors]

    def sample_rows(self, column_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent random rows of the segments, as (segment length, `column_count`)."""
        start_rows = rng.choice(self.start_rows, (self.segment_length, column_count))
        return start_rows + np.arange(self.segment_length)[:, None]


class SequenceBatches(NamedTuple):
    """Input sequences for inference, and the location of each requested row in them."""

    sequence_rows: np.ndarray  # (bars, sequences) row indices, which may exceed the last row
    time_indices: np.ndarray  # each requested row's index on the first axis
    sequence_indices: np.ndarray  # each requested row's index on the second axis


def compute_calendar_blocks(dates: np.ndarray, bar_seconds: float) -> np.ndarray:
    """Return the index of each date's calendar block: `SEQUENCE_BARS` * `bar_seconds` long."""
    block_duration = np.timedelta64(max(round(SEQUENCE_BARS * bar_seconds), 1), "s")
    return (dates - np.datetime64(0, "s")) // block_duration


def build_sequence_batches(
    rows: np.ndarray,
    first_rows: np.ndarray,
    warm_up_bars: int,
    dates: np.ndarray | None,
    bar_seconds: float,
) -> SequenceBatches:
    """Group the sorted `rows` into sequences, each of which is preceded by `warm_up_bars` rows.

    No row's sequence reads before that row's entry in `first_rows`. Sequences start at calendar
    blocks of `dates`, so a bar's output does not depend on where the file or the backtest starts.
    If `dates` is None, each row has a separate sequence.
    """
    start_rows = rows
    if dates is not None:
        is_block_start = np.diff(compute_calendar_blocks(dates, bar_seconds), prepend=-1) != 0
        start_rows = np.maximum.accumulate(np.arange(len(dates)) * is_block_start)[rows]
        # Split a block that contains more bars than one sequence.
        start_rows += (rows - start_rows) // SEQUENCE_BARS * SEQUENCE_BARS
        start_rows = np.maximum(start_rows, first_rows)
    unique_start_rows, first_indices, sequence_indices = np.unique(
        start_rows, return_index=True, return_inverse=True
    )
    row_offsets = rows - start_rows
    sequence_rows = unique_start_rows + np.arange(-warm_up_bars, row_offsets.max() + 1)[:, None]
    return SequenceBatches(
        np.maximum(sequence_rows, first_rows[first_indices]),
        row_offsets + warm_up_bars,
        sequence_indices,
    )
