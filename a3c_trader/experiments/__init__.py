"""Groups of runs: batches, searches, walk-forwards and comparisons."""
