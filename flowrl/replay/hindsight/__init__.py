"""Hindsight experience replay: sampled rows get goals that their episodes did achieve."""
