"""Checks, before anything starts, that a plan's batches and buffers suit each other and fit in memory."""
