"""A Minari dataset on disk."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

from flowrl.datasets.episodes import StoredEpisode, checked
from flowrl.datasets.images import decoded, undecoded
from flowrl.datasets.places import METADATA, DatasetName, find_data, require_minari
from flowrl.envs.factory import Spaces
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import SUPPORTED, is_supported
from flowrl.errors import ConfigError, printable, quoted
from flowrl.visibility import internal

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")

_EPISODES_PER_OPENING = 16
"""Until its file is closed, HDF5 caches about 100 KB for each episode that was read."""


class Dataset:
    """Logged episodes on disk, in Minari's format. Opening a dataset reads only its metadata.

    Minari's HDF5 format is always read, and its Arrow and Parquet formats are read if `pyarrow` is installed.
    Compressed images must be JPEG, which is what Minari writes. Opening a dataset downloads nothing, and never imports
    or makes the env that the dataset names, so the metadata must state the spaces.

    A plan loads all the episodes into memory, and checks them before its first update. An error names the episode and
    the field. These are refused:

    - a dataset that is damaged, shorter than its metadata says, or too large for the machine's memory
    - a NaN, an infinity, or an array of the wrong length or shape
    - an action outside its space or forbidden by its step's mask, and a discrete observation outside its space
    - an end flag before an episode's last step
    - spaces whose keys, shapes or choices differ from the env's

    An observation may lie outside its Box. An episode with no end flag counts as truncated. `float64` values are held
    as `float32`. If a Box has other bounds than the env's, the env's bounds are used, and a warning names the actions
    whose bounds differ. Of the infos, only `action_mask` is read.

    Args:
        name: A Minari id, such as `"cartpole/expert-v0"`, or the path of a dataset's folder. Ids are looked up in
            `MINARI_DATASETS_PATH`, by default `~/.minari/datasets`. Begin a path with `./` if it looks like an id.

    Attributes:
        name: The id or path, as it was given.
        spaces: The observation space and the action space. `Policy` takes them in place of an env.
        episodes: The number of episodes.
        steps: The number of steps in all episodes together.

    Raises:
        ConfigError: The dataset is missing, damaged or empty, flowrl does not support its spaces, or the extra
            `offline` is not installed.
    """

    def __init__(self, name: DatasetName) -> None:
        require_minari()
        from minari.dataset.minari_storage import MinariStorage

        path = find_data(name)
        self.name: str = os.fspath(name)
        with self._reading(METADATA):
            metadata = dict(MinariStorage.read_raw_metadata(path))
        for key in ("observation_space", "action_space"):
            if not isinstance(metadata.get(key), str):  # Minari would then make the env that the metadata names.
                raise ConfigError(
                    f"{self!r}: {METADATA} has no {key}, and flowrl does not run a dataset's env to find it out; "
                    "add it there, as minari.serialization.serialize_space(space) gives it"
                )
        for key in ("total_episodes", "total_steps"):
            if type(count := metadata.get(key)) is not int or count < 0:
                raise ConfigError(f"{self!r}: {METADATA} has {quoted(count)} for {key}, which is not a count")
        self.episodes: int = metadata["total_episodes"]
        self.steps: int = metadata["total_steps"]
        if not self.episodes or not self.steps:
            raise ConfigError(f"{self!r} is empty: it has {self.episodes} episodes and {self.steps} steps")
        with self._reading(f"the storage that {METADATA} describes"):
            self._storage = MinariStorage.read(path)
        self.spaces: Spaces = Spaces(self._storage.observation_space, self._storage.action_space)
        for field, space in zip(_FIELDS, self.spaces, strict=False):
            if not is_supported(space):
                raise ConfigError(f"{self!r}: {field} must be {SUPPORTED}, but they are {space}")
        self._has_jpegs = self._storage.jpeg_encoding
        if self._has_jpegs:
            observations, actions = map(undecoded, self.spaces)
            self._storage = type(self._storage)(path, observations, actions, jpeg_encoding=False)

    @internal
    def read(self, spaces: Spaces) -> Iterator[StoredEpisode]:
        """Each episode in turn, checked against these spaces. Only one is in memory at a time."""
        numbers, steps = range(self.episodes), 0
        blocks = (numbers[first : first + _EPISODES_PER_OPENING] for first in numbers[::_EPISODES_PER_OPENING])
        stored = itertools.chain.from_iterable(map(self._storage.get_episodes, blocks))
        for number in numbers:
            with self._reading(f"episode {number}"):
                found = next(stored)
            for field, space in zip(_FIELDS, self.spaces if self._has_jpegs else (), strict=False):
                with self._reading(f"episode {number}'s {field}"):
                    found[field] = decoded(space, found[field])
            masks = (found["infos"] or {}).get(MASK_KEY)
            episode = StoredEpisode(**{field: found[field] for field in _FIELDS}, masks=masks)
            episode = checked(episode, spaces, f"{self!r}, episode {number}")
            if (steps := steps + len(episode.rewards)) > self.steps:
                raise ConfigError(
                    f"{self!r}, episode {number}: rewards goes past the {self.steps} steps that {METADATA} counts"
                )
            yield episode
        if steps < self.steps:
            raise ConfigError(
                f"{self!r} is cut short: up to its last episode, {self.episodes - 1}, rewards has {steps} steps, "
                f"but {METADATA} counts {self.steps}"
            )

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise ConfigError(f"{self!r}: its format needs another package: {error}") from None
        except Exception as error:  # Minari, HDF5 and Arrow raise errors of every kind for a damaged file.
            reason = printable(f"{type(error).__name__}: {error}".removesuffix(": "))
            raise ConfigError(f"{self!r} is damaged or cut short: cannot read {part} ({reason})") from None

    def __repr__(self) -> str:
        return f"dataset {self.name}"
