"""The ways in which a worker makes fragments from its envs."""
