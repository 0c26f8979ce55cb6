"""Gymnasium tasks. Importing this package registers MountainHike-v0 and Trading-v0."""

import gymnasium

gymnasium.register(
    "MountainHike-v0",
    entry_point="a3c_trader.tasks.mountain_hike:MountainHike",
    vector_entry_point="a3c_trader.tasks.mountain_hike:MountainHikes",
)
gymnasium.register("Trading-v0", entry_point="a3c_trader.tasks.trading_env:TradingEnv")
