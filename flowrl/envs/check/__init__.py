"""`flowrl check-env`: plays an env with random actions, and collects its faults."""
