"""Envs that live on actors of their own."""
