"""Fakes and checks for testing operators and plans."""
