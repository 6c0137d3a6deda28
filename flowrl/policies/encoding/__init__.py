"""Between an env's observations and actions, and the arrays that a network takes and gives."""
