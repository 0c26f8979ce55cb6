"""Binance's USDT perpetuals: history from its public archive, and the latest bars from its API."""
