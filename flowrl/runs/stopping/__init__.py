"""Ends a run in bounded time after a signal or the loss of Ray."""
