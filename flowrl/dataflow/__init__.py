"""Streams, operators, gathers, schedules and the runner. Nothing here knows JAX, Ray or RL."""
