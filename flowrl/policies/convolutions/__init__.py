"""Convolutions in the forms that a CPU computes fastest."""
