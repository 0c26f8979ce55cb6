"""The labels of a trained network, where the agent fell back to the baseline policy."""

NETWORK_LABEL = "Trained network"
FALLBACK_LABEL = "Agent (fallback)"
# Appended to a run's name in an experiment.
NETWORK_SUFFIX = " (network)"
FALLBACK_SUFFIX = " (fallback)"
NETWORK_PREFIX = "network_"  # of its files, and of its columns in summary.csv
