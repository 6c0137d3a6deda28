"""PettingZoo's own envs, by their ids."""

from __future__ import annotations

import re

from flowrl.errors import ConfigError, suggest

PREFIX = "pettingzoo/"


class ZooEnv:
    """Makes `pettingzoo/<id>`, in its parallel form if it has one."""

    def __init__(self, name: str) -> None:
        import pettingzoo

        self.id = name
        self._zoo_id = re.sub(r"_v(\d+)$", r"-v\1", name.removeprefix(PREFIX))
        if self._zoo_id not in pettingzoo.aec_registry and self._zoo_id not in pettingzoo.parallel_registry:
            known = [PREFIX + known for known in pettingzoo.aec_registry]
            raise ConfigError(f"unknown env {name!r}; {suggest(name, known)}")
        self._form = "parallel" if self._zoo_id in pettingzoo.parallel_registry else "aec"

    def __call__(self, **kwargs: object) -> object:
        import pettingzoo

        return pettingzoo.make(self._form, self._zoo_id, **kwargs)
