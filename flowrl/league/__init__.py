"""Decentralized learning, and league play on top of it."""
