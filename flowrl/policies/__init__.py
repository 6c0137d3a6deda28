"""Networks, distributions, exploration and normalizers."""
