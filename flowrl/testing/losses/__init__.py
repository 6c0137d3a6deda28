"""The check for losses."""
