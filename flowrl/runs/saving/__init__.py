"""A run's folder and checkpoints, and how a run's state is stored and restored."""
