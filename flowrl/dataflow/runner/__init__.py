"""Runs a plan: the loop, the running sources and gathers, prefetching and timing."""
