"""Families of envs that flowrl knows by their ids."""
