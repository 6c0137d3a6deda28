"""Making envs, and stepping many at once."""
