"""Chronological splits of the bars into training, validation and held-out rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import pandas as pd
from msgspec import Struct, field

from a3c_trader.data.prices import PriceData
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.preprocessing import FEATURE_WARM_UP_BARS
from a3c_trader.settings import Settings
from a3c_trader.settings.data import DEFAULT_HOLDOUT
from a3c_trader.utils import UserError

VALIDATION_FRACTION = 0.15
MIN_TRAINING_BARS = 40
MIN_EVALUATION_BARS = 10  # for validation or for a test


class TrainingCutoffs(Struct, frozen=True):
    """The last timestamps used for training and for selection, by a model or its ancestors."""

    trained_until: str = field(name="trained_until")
    selected_until: str = field(name="selected_until")


@dataclass(frozen=True)
class DataSplit:
    training: range
    validation: range
    held_out: range

    @property
    def in_sample_rows(self) -> range:
        """The rows to report on if `held_out` is empty."""
        return self.validation or select_recent_rows(self.training)

    def merge_validation(self) -> DataSplit:
        """Return a split whose `training` rows include the `validation` rows."""
        stop = self.validation.stop
        training = range(self.training.start, stop) if self.training else self.training
        return DataSplit(training, range(stop, stop), self.held_out)


def select_recent_rows(rows: range) -> range:
    """Return the end of `rows`, with the size of the default holdout.

    Compounded over all `rows`, an in-sample return would be misleadingly large.
    """
    return rows[-max(round(DEFAULT_HOLDOUT * len(rows)), MIN_EVALUATION_BARS) :]


def merge_dates(price_series: Sequence[PriceData]) -> pd.DatetimeIndex:
    """Return the union of the dates of `price_series` within the requested date range."""
    date_indexes = (prices.dates[prices.rows.start : prices.rows.stop] for prices in price_series)
    return reduce(pd.Index.union, date_indexes)


def find_row_index(prices: PriceData, date: pd.Timestamp | str, side: str = "left") -> int:
    """Return the insertion index of `date`, clipped to `prices.rows` after the warm-up."""
    row = int(prices.dates.searchsorted(pd.Timestamp(date), side))
    return min(max(row, prices.rows.start, FEATURE_WARM_UP_BARS), prices.rows.stop)


def compute_holdout_start(price_series: Sequence[PriceData], holdout: float | str) -> pd.Timestamp:
    """Return the first held-out timestamp for `holdout`, which is a fraction or a date.

    All `price_series` use the same one, so no training period overlaps any test period.
    """
    if isinstance(holdout, str):
        return pd.Timestamp(holdout)
    dates = merge_dates(price_series)
    start_index = round(len(dates) * (1 - holdout))
    return dates[start_index] if start_index < len(dates) else dates[-1] + pd.Timedelta(seconds=1)


def split_periods(
    price_series: Sequence[PriceData],
    settings: Settings,
    holdout_start: pd.Timestamp,
    cutoffs: TrainingCutoffs | None = None,
) -> list[DataSplit]:
    """Return one chronological split per element of `price_series`.

    With a parent model's `cutoffs`, validation excludes the rows that it trained on, and the
    held-out rows exclude those that it was selected on.
    """
    dates = merge_dates(price_series)
    in_sample_count = int(dates.searchsorted(holdout_start))
    training_count = round(in_sample_count * (1 - VALIDATION_FRACTION))
    validation_start = dates[training_count] if training_count < in_sample_count else holdout_start
    is_pooled = len(price_series) > 1
    splits = []
    for prices in price_series:
        first_row, validation_row, holdout_row = (
            find_row_index(prices, date) for date in (dates[0], validation_start, holdout_start)
        )
        split = DataSplit(
            range(first_row, validation_row),
            range(validation_row, holdout_row),
            range(holdout_row, prices.rows.stop),
        )
        if not is_pooled:
            validate_split_sizes(prices, split, settings)
        if cutoffs:
            # With fewer bars, noise would determine whether a checkpoint is accepted.
            min_validation_bars = max(MIN_EVALUATION_BARS, (holdout_row - validation_row) // 2)
            validation_row = max(
                validation_row, find_row_index(prices, cutoffs.trained_until, "right")
            )
            holdout_row = max(holdout_row, find_row_index(prices, cutoffs.selected_until, "right"))
            if holdout_row - validation_row < min_validation_bars:
                validation_row = holdout_row
            split = DataSplit(
                range(first_row, validation_row),
                range(validation_row, holdout_row),
                select_evaluation_rows(holdout_row, prices),
            )
        splits.append(drop_short_ranges(split, settings) if is_pooled else split)
    if is_pooled and not (
        any(split.training for split in splits)
        and (cutoffs or not settings.source.holdout or any(split.held_out for split in splits))
    ):
        raise UserError(
            "Too few bars: no code has enough to train on, or to test. "
            "Change --holdout or the dates."
        )
    return splits


def drop_short_ranges(split: DataSplit, settings: Settings) -> DataSplit:
    """Return `split` with every range below its minimum size emptied.

    A pooled instrument that is listed late or delisted early is used only in the other ranges.
    """
    min_sizes = compute_min_training_bars(settings), MIN_EVALUATION_BARS, MIN_EVALUATION_BARS
    return DataSplit(
        *(
            rows if len(rows) >= min_size else range(rows.stop, rows.stop)
            for rows, min_size in zip(vars(split).values(), min_sizes, strict=True)
        )
    )


def compute_min_training_bars(settings: Settings) -> int:
    return max(MIN_TRAINING_BARS, settings.learner.t_max + 4)


def select_evaluation_rows(first_row: int, prices: PriceData) -> range:
    """Return the rows of `prices` from `first_row`, or an empty range if too few to evaluate."""
    stop = prices.rows.stop
    return range(first_row if stop - first_row >= MIN_EVALUATION_BARS else stop, stop)


def validate_split_sizes(prices: PriceData, split: DataSplit, settings: Settings) -> None:
    """Raise `UserError`, with the required bar count, if a range of `split` is too short."""
    holdout = settings.source.holdout
    min_training_bars = compute_min_training_bars(settings)
    min_holdout_bars = MIN_EVALUATION_BARS if holdout else 0
    if (
        len(split.training) >= min_training_bars
        and len(split.validation) >= MIN_EVALUATION_BARS
        and len(split.held_out) >= min_holdout_bars
    ):
        return
    if isinstance(holdout, float) and not settings.experiment.pool:
        warm_up_bars = max(FEATURE_WARM_UP_BARS - prices.rows.start, 0)

        def is_sufficient(bar_count: int) -> bool:
            in_sample_count = round(bar_count * (1 - holdout))
            training_count = round(in_sample_count * (1 - VALIDATION_FRACTION))
            return (
                training_count - warm_up_bars >= min_training_bars
                and in_sample_count - training_count >= MIN_EVALUATION_BARS
                and bar_count - in_sample_count >= min_holdout_bars
            )

        lower_bound = max(1, int((min_holdout_bars - 1) / holdout) if holdout else 1)
        required_count = next(filter(is_sufficient, itertools.count(lower_bound)))
        raise UserError(
            f"Too few bars: {prices.code} has {len(prices.rows):,} in the range, and training "
            f"needs {required_count:,} ({warm_up_bars} warm up the features). "
            "Widen the dates, or add bars."
        )
    raise UserError(
        f"Too few bars: {prices.code} would have {len(split.training):,} to train on, "
        f"{len(split.validation):,} to validate and {len(split.held_out):,} to test, but it "
        f"needs {min_training_bars}, {MIN_EVALUATION_BARS} and {min_holdout_bars}. "
        "Change --holdout or the dates."
    )


def select_test_rows(
    price_series: Sequence[PriceData], settings: Settings, cutoffs: TrainingCutoffs | None
) -> list[tuple[range, bool]]:
    """Return `(rows, is_out_of_sample)` for the backtest of every element of `price_series`."""
    holdout = settings.source.holdout
    # A saved model's `cutoffs` determine the first row, unless --holdout requests a later one.
    holdout_start = (
        compute_holdout_start(price_series, holdout)
        if not cutoffs or "holdout" in settings.explicit_names
        else None
    )
    selections = []
    for prices in price_series:
        start_date = holdout_start if holdout_start is not None and holdout else prices.dates[0]
        first_row = find_row_index(prices, start_date)
        if not select_evaluation_rows(first_row, prices):
            if len(price_series) > 1:
                selections.append((range(0), False))
                continue
            last_date = format_timestamp(prices.dates[prices.rows.stop - 1])
            raise UserError(
                f"Too few bars: {prices.code} has {prices.rows.stop - first_row} to trade up to "
                f"{last_date}, and a test needs {MIN_EVALUATION_BARS} after "
                f"{FEATURE_WARM_UP_BARS} of warm-up. Widen the dates or --holdout."
            )
        if cutoffs:
            cutoff_row = find_row_index(prices, cutoffs.selected_until, "right")
            if out_of_sample_rows := select_evaluation_rows(max(first_row, cutoff_row), prices):
                selections.append((out_of_sample_rows, True))
                continue
        rows = range(first_row, prices.rows.stop)
        if holdout_start is None:
            rows = select_recent_rows(rows)
        selections.append((rows, not cutoffs))
    if any(is_out_of_sample for _, is_out_of_sample in selections):
        # Exclude the instruments whose data ends before the out-of-sample period.
        return [
            (rows if is_out_of_sample else range(0), is_out_of_sample)
            for rows, is_out_of_sample in selections
        ]
    if not any(rows for rows, _ in selections):
        raise UserError("Too few bars: no code has enough to test. Widen the dates or --holdout.")
    return selections


def split_folds(prices: PriceData, settings: Settings) -> list[DataSplit]:
    """Split the held-out rows of `prices` into --folds folds with an expanding training window."""
    fold_count = settings.experiment.folds
    held_out = range(
        find_row_index(prices, compute_holdout_start([prices], settings.source.holdout)),
        prices.rows.stop,
    )
    if len(held_out) < fold_count * MIN_EVALUATION_BARS:
        raise UserError(
            f"Too few bars: {fold_count} folds need {fold_count * MIN_EVALUATION_BARS} held-out "
            f"bars, and there are {len(held_out)}. Raise --holdout, or lower --folds."
        )
    boundaries = [
        held_out.start + len(held_out) * index // fold_count for index in range(fold_count + 1)
    ]
    folds = []
    cutoffs = None
    for start, stop in itertools.pairwise(boundaries):
        (split,) = split_periods([prices], settings, prices.dates[start], cutoffs)
        folds.append(DataSplit(split.training, split.validation, range(start, stop)))
        if settings.scope.refits_folds:
            last_date = format_timestamp(prices.dates[start - 1])
            cutoffs = TrainingCutoffs(last_date, last_date)
    return folds
