"""Keys of each step's info, as fields of the batch."""
