"""Paper trading: a forward test whose orders are recorded before their fills are known."""
