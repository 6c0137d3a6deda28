"""Checks, during training, that an env keeps to its spaces and hides no state."""
