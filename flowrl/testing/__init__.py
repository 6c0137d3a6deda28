"""Fakes and checks for testing operators and plans, with no Ray, JAX or env.

Only `check_loss`, `PROBES` and `check_probe` need Gymnasium and JAX, and they load when they are first used.
Every check raises `AssertionError` with a message that says what to change, so the checks work under any test runner.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
