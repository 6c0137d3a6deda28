"""Fakes and checks for testing operators and plans, with no Ray, JAX or env.

Only `check_loss`, `PROBES` and `check_probe` need Gymnasium and JAX, and they load when they are first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
