"""The parts of `flowrl eval`."""
