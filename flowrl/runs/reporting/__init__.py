"""A run's reports: making them, showing them, and writing them to files."""
