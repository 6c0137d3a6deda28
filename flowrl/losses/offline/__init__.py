"""Losses that learn from logged episodes alone."""
