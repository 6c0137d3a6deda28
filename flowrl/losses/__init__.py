"""Returns, V-trace and the losses: pure functions of arrays."""
