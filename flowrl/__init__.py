"""Distributed reinforcement learning as short dataflow plans, on Ray and JAX.

Each name is loaded when it is first used, so that a test of one operator imports neither JAX nor Ray.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
