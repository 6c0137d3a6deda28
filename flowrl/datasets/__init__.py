"""Logged episodes in Minari's format: finding, checking, sampling and writing them."""
