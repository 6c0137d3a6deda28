"""Runs a policy's `act` function somewhere, with the weights that were loaded."""
