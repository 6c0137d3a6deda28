"""Envs that are written in JAX, so that their steps can be compiled together with the policy's."""
