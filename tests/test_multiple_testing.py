"""Multiple-testing correction of p-values across separate commands."""

import shutil

import pytest

from a3c_trader.experiments.corrections import UncorrectedTest, correct_p_values
from a3c_trader.experiments.holdout_registry import (
    HoldoutTest,
    HoldoutTestRegistry,
    compute_test_key,
)
from a3c_trader.settings import Settings
from tests.helpers import write_market

DNN_FLAGS = "--model DNN --workers 1 --steps 60000"


@pytest.mark.slow
def test_holdout_test_count_grows_only_with_new_model_or_period(cli, toy, tmp_path):
    def count_holdout_tests(flags, name=None):
        """Run `flags`, assert the Bonferroni correction, and return its test count."""
        evaluation = cli(flags, name=name).summary["test"]
        test_count = evaluation["looks"]
        assert evaluation["p_value"] == min(test_count * evaluation["uncorrected_p_value"], 1)
        return test_count

    assert count_holdout_tests(f"--code TOY {DNN_FLAGS}", "a") == 1
    assert count_holdout_tests("--mode monkey --code TOY", "random") == 1
    assert count_holdout_tests("--mode test --load a", "repeat") == 1
    assert count_holdout_tests("--mode test --load a --fee 0.001", "high_fee") == 1
    assert count_holdout_tests(f"--code TOY {DNN_FLAGS} --seed 1", "b") == 2
    assert count_holdout_tests("--mode test --load a --end_date 20220801") == 3
    shutil.rmtree(tmp_path / "logs" / "run6")
    renamed_path = shutil.copyfile(toy, tmp_path / "renamed.csv")
    renamed_run = cli(f"{DNN_FLAGS} --seed 2 --data {renamed_path}")
    assert renamed_run.summary["test"]["looks"] == 4
    assert "corrected for 4 tests" in renamed_run.stdout
    assert "corrected for 4 tests" in cli("--mode predict --load a").stdout

    comparison = cli("--mode compare --runs a repeat b random")
    table = comparison.read_table("summary.csv").set_index("run")
    assert table.p_value["a"] == table.p_value["repeat"]
    assert (table.p_value / table.p_value_alone).max() == pytest.approx(4)
    assert table.validation_score.notna().tolist() == [True, True, True, False]
    assert "different costs" not in comparison.stdout
    fee_comparison = cli("--mode compare --runs a high_fee")
    assert "--fee is 0.0001 in a, and 0.001 in high_fee" in fee_comparison.stdout

    write_market(toy, "trend", 900, seed=5, edge=0.8)  # different bars under the same ticker
    assert count_holdout_tests(f"--code TOY {DNN_FLAGS}") == 1


def make_holdout_test(key, series_id="s"):
    return HoldoutTest(key, key, key, "A", False, series_id, {})


def test_corrected_p_values_match_reference_values():
    tests = [
        UncorrectedTest(make_holdout_test(key), key, p_value, 1)
        for key, p_value in (("a", 0.01), ("b", 0.04), ("a", 0.02))
    ]
    registry = HoldoutTestRegistry(
        [make_holdout_test("a"), make_holdout_test("b"), make_holdout_test("c", "unrelated")]
    )
    p_values = [correction.p_value for correction in correct_p_values(tests, registry)]
    assert p_values == pytest.approx([0.02, 0.04, 0.04])

    # A registered test of the same series that is not among `tests` adds 1 to each factor.
    corrections = correct_p_values(tests, HoldoutTestRegistry([make_holdout_test("c")]))
    assert corrections == [pytest.approx((p_value, 3)) for p_value in (0.03, 0.08, 0.06)]


@pytest.mark.parametrize("flag", [{"risk_aversion": 2.0}, {"members_per_position": 3}])
def test_another_allocation_is_another_test_only_for_a_portfolio(flag):
    for scope_flags, expected_count in ({"portfolio": True}, 2), ({}, 1):
        keys = {
            compute_test_key("model", Settings.from_values(scope_flags | flags), "2020", "2021")
            for flags in ({}, flag)
        }
        assert len(keys) == expected_count
