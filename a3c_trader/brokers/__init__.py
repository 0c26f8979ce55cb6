"""Real orders: the brokers, the order journal, and the checks before each order."""
