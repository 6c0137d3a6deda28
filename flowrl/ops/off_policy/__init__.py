"""Operators for learning from replay: they shape fragments for a buffer, fill it, and sample it."""
