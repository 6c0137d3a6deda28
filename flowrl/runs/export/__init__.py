"""Exported policies: making one, its file, and acting with it."""
