"""Writes a new Minari dataset, an episode at a time."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from typing import Self

from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict

from flowrl.datasets.episodes import StoredEpisode, checked
from flowrl.datasets.places import DATA, METADATA, DatasetName, as_id, new_folder, require_minari
from flowrl.envs.factory import Spaces
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import SUPPORTED, Space, is_supported, parts_of
from flowrl.errors import ConfigError, quoted


class DatasetWriter:
    """A context manager that writes to a hidden folder, and gives that the dataset's name when the block ends.

    So a dataset never holds half an episode, and none is ever overwritten. Images are stored byte for byte.

    Args:
        name: A Minari id, or the path of a folder that does not exist yet.
        spaces: Those of the episodes.
        env_spec: Lets Minari's users make the env again.
        description: For the metadata.
        keep_partial: Whether a block that raises or is interrupted still leaves a dataset of its whole episodes.

    Attributes:
        path: The dataset's folder. It is not made if no episode was added.
        episodes: How many have been added.
        steps: The steps in those.
    """

    def __init__(
        self,
        name: DatasetName,
        spaces: Spaces,
        *,
        env_spec: EnvSpec | None = None,
        description: str | None = None,
        keep_partial: bool = True,
    ) -> None:
        require_minari()
        self.path = new_folder(name)
        for field, space in zip(("observations", "actions"), spaces, strict=True):
            _check_keys(field, space)
            if not is_supported(space):
                raise ConfigError(f"a dataset's {field} must be {SUPPORTED}, not {space}")
        self.episodes = self.steps = 0
        self._name, self._spaces, self._env_spec, self._keep_partial = name, spaces, env_spec, keep_partial
        self._id = as_id(name) or as_id(self.path.name) or re.sub(r"[^-\w]", "_", self.path.name) + "-v0"
        self._description = {} if description is None else {"description": description}
        self._draft = self.path.with_name(f".{self.path.name}.partial-{secrets.token_hex(4)}")

    def __enter__(self) -> Self:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        try:
            with self._writing():
                self._draft.mkdir(parents=True)
                data = self._draft / DATA
                self._storage = MinariStorage.new(data, *self._spaces, self._env_spec, jpeg_encoding=False)
                own = {"dataset_id": self._id, "minari_version": minari.__version__, **self._description}
                self._metadata = MinariStorage.read_raw_metadata(data) | own
        except BaseException:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise
        return self

    def add(self, episode: StoredEpisode) -> None:
        """Checks and stores an episode of one step or more. Raises `ConfigError`, naming it and the field."""
        from minari.data_collector import EpisodeBuffer

        where = f"dataset {self._name}, episode {self.episodes}"
        fields = checked(episode, self._spaces, where)._asdict()
        if not (steps := len(fields["rewards"])):
            raise ConfigError(f"{where}: rewards is empty")
        masks = fields.pop("masks")
        with self._writing():
            self._storage.update_episodes([EpisodeBuffer(**fields, infos={} if masks is None else {MASK_KEY: masks})])
        self.episodes, self.steps = self.episodes + 1, self.steps + steps

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if not self.episodes or (kind is not None and not self._keep_partial):
            shutil.rmtree(self._draft, ignore_errors=True)
            return
        with self._writing():
            if kind is not None:
                self._drop_unfinished()
            totals = {"total_episodes": self.episodes, "total_steps": self.steps}
            size = {"dataset_size": float(self._storage.get_size())}
            (self._draft / DATA / METADATA).write_text(json.dumps(self._metadata | totals | size))
            self._add_namespace()
        try:
            self._draft.rename(self.path)  # It fails if another writer has put a dataset there meanwhile.
        except OSError as error:
            raise ConfigError(f"cannot make {self.path}: {error.strerror}; the episodes are in {self._draft}") from None

    def _drop_unfinished(self) -> None:
        import h5py

        (path,) = (self._draft / DATA).glob("*.hdf5")
        with h5py.File(path, "a") as file:
            file.pop(f"episode_{self.episodes}", None)

    def _add_namespace(self) -> None:
        from minari.namespace import create_namespace, list_local_namespaces

        if (namespace := self._id.rpartition("/")[0]) and namespace not in list_local_namespaces():
            create_namespace(namespace)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write the dataset {self.path}: {error.strerror or error}") from None


def _check_keys(path: str, space: Space) -> None:
    """Each key names an HDF5 group. Minari would write one with a slash, and then fail to read it."""
    for key, part in (parts_of(space) or {}).items():
        if isinstance(space, Dict) and (not isinstance(key, str) or key in ("", ".") or "/" in key or "\0" in key):
            raise ConfigError(
                f"{path} has the key {quoted(key)}, which Minari's format cannot hold; use a name without a slash"
            )
        _check_keys(f"{path}/{key}", part)
