"""Prices, universes, and the rules and costs of trading them."""
