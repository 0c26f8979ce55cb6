"""A paper account that is given a saved settings.toml."""

import pytest

from tests.paper_accounts import ScriptedAccount, make_prices


@pytest.mark.parametrize("is_portfolio", [False, True])
def test_default_position_in_config_is_no_correction(tmp_path, is_portfolio):
    account = ScriptedAccount(tmp_path, is_portfolio=is_portfolio)
    table = make_prices(("AAA", "BBB") if is_portfolio else ("AAA",))
    account.advance(table, 100, targets={"AAA": 10})
    config_path = tmp_path / "saved.toml"
    config_path.write_text("position = 0.0\n")  # as every run's settings.toml has
    account.advance(table, 101, f"--config {config_path}")
    assert account.balances["AAA"] == 10
    if not is_portfolio:
        account.advance(table, 102, f"--config {config_path} --position 0")
        assert "AAA" not in account.balances
