"""The parts of `flowrl eval`. `flowrl record` and `flowrl export` share some."""
