"""Data splits, feature selection, validation, the trainer, and the trained model."""
