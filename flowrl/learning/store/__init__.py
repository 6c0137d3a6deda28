"""Many policies behind one resource, at the cost of the few that are in use."""
