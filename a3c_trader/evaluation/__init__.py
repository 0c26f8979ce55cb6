"""Ledgers, metrics, baselines and tests of skill."""
