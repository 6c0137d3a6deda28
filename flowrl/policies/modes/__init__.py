"""Runs a network that has statistics or random numbers in the mode that a worker or a loss asks for."""
