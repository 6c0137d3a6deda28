"""Looks after the processes of a private Ray."""
