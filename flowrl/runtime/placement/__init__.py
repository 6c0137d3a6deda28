"""Finds room for actors on a cluster's nodes."""
