"""Multiple-testing correction of a table's p-values, for its runs and for other holdout tests."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from a3c_trader.evaluation.significance import apply_holm_correction
from a3c_trader.experiments.holdout_registry import HoldoutTest, HoldoutTestRegistry


class UncorrectedTest(NamedTuple):
    holdout_test: HoldoutTest | None
    label: str
    p_value: float
    test_count: int  # the number of holdout tests that the run's own correction used

    @staticmethod
    def make_key(holdout_test: HoldoutTest | None, label: str) -> tuple[str, str]:
        """Return the series and key of `holdout_test`, or `label` for both if it is None."""
        return (holdout_test.series_id, holdout_test.key) if holdout_test else (label, label)


class Correction(NamedTuple):
    p_value: float
    test_count: int


def correct_p_values(
    tests: Sequence[UncorrectedTest], registry: HoldoutTestRegistry
) -> list[Correction]:
    """Apply Holm's correction among `tests`, and Bonferroni's for the other tests in `registry`.

    Tests with the same key count as one.
    """
    keys = [UncorrectedTest.make_key(test.holdout_test, test.label) for test in tests]
    min_p_values: dict[tuple[str, str], float] = {}
    for key, test in zip(keys, tests, strict=True):
        min_p_values[key] = min(test.p_value, min_p_values.get(key, 1.0))
    holm_p_values = dict(
        zip(min_p_values, apply_holm_correction(list(min_p_values.values())), strict=True)
    )
    table_keys = defaultdict(set)
    for series, test_key in min_p_values:
        table_keys[series].add(test_key)
    registered_keys = defaultdict(set)
    for holdout_test in registry.tests:
        registered_keys[holdout_test.series_id].update(holdout_test.keys)
    corrections = []
    for key, test in zip(keys, tests, strict=True):
        series = key[0]
        total_count = max(len(registered_keys[series] | table_keys[series]), test.test_count)
        external_count = total_count - len(table_keys[series])
        factor = holm_p_values[key] / min_p_values[key] + external_count
        p_value = min(test.p_value * factor, 1.0)
        corrections.append(Correction(p_value, len(min_p_values) + external_count))
    return corrections
