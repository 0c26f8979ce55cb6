"""Downloads of prices and funding rates, and their cache."""
