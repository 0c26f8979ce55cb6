"""The backtest loop, its strategies, and the markets that they trade."""
