"""Films an env for `flowrl eval --video`."""

from __future__ import annotations

import contextlib
import logging
import os
import pathlib
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from flowrl.dataflow.failure import describe
from flowrl.envs.factory import EnvFactory
from flowrl.envs.interfaces import EnvKwargs
from flowrl.envs.suites.atari import is_atari
from flowrl.errors import ConfigError, FlowrlError
from flowrl.runs.extras import import_extra
from flowrl.trees import Tree

logger = logging.getLogger("flowrl")

Env = TypeVar("Env")
Film: TypeAlias = Callable[[Tree], None]
"""Adds a frame to the video. It takes the newest observation."""

_YUV = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"  # What players expect. It needs even sizes.
ENCODINGS = {
    ".mp4": f"{_YUV} -c:v libx264 -crf 20 -preset veryfast",
    ".webm": f"{_YUV} -c:v libvpx-vp9 -crf 30 -b:v 0 -deadline realtime",
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}
DEFAULT_FPS, ATARI_FPS = 30, 15


class FilmedEnv(EnvFactory):
    """Makes envs that render, and takes pictures of the last one that it made."""

    def __init__(self, env: str, kwargs: EnvKwargs, wrappers: Sequence[str] = ()) -> None:
        # pygame would greet on stdout, and complain where there is no sound card or screen.
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        super().__init__(env, kwargs=kwargs, wrappers=wrappers, native_vector=False)
        self._atari = isinstance(self.maker, gym.envs.registration.EnvSpec) and is_atari(self.maker)
        self._plain_kwargs = self.kwargs
        if not self._atari:
            if kwargs.get("render_mode") not in (None, "rgb_array"):
                logger.warning("--video makes the env with render_mode='rgb_array', not %r", kwargs["render_mode"])
            self.kwargs = {**kwargs, "render_mode": "rgb_array"}
        self._env: Any = None
        self._refusal = ""

    def make_single(self, worker_index: int, env_index: int) -> object:
        return self._keep(lambda: EnvFactory.make_single(self, worker_index, env_index))

    def make_vector(self, count: int, worker_index: int) -> gym.vector.VectorEnv:
        return self._keep(lambda: EnvFactory.make_vector(self, count, worker_index))

    @property
    def fps(self) -> float:
        metadata = getattr(self._env, "metadata", None) or {}
        return ATARI_FPS if self._atari else float(metadata.get("render_fps") or DEFAULT_FPS)

    def picture(self, obs: Tree) -> NDArray[np.uint8]:
        """ale-py's vector env does not render, so an Atari game is shown as the policy sees it."""
        if self._atari:
            if not isinstance(obs, np.ndarray) or obs.dtype != np.uint8 or obs.ndim not in (3, 4):
                raise ConfigError(f"--video shows {self!r} as the policy sees it, and its wrappers leave no pictures")
            screen = obs[-1].repeat(4, axis=0).repeat(4, axis=1)
            return np.asarray(screen if screen.ndim == 3 else np.stack([screen] * 3, axis=-1))
        try:
            picture = self._env.render()
        except Exception as error:
            raise self._cannot(f"its render() raised {describe(error)}") from error
        if isinstance(self._env, gym.vector.VectorEnv) and picture is not None:
            picture = picture[0]
        array = np.asarray(picture)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
            what = f"{array.dtype} of shape {array.shape}" if array.ndim else type(picture).__name__
            raise self._cannot(f"its render() returned {what}")
        return array[..., :3]

    def _keep(self, make: Callable[[], Env]) -> Env:
        try:
            self._env = env = make()
        except TypeError as error:
            if self.kwargs is self._plain_kwargs:
                raise
            # It may take no render_mode, and draw without being asked to. Any other fault comes up again.
            self.kwargs, self._refusal = self._plain_kwargs, f" (with a render_mode, it raised {describe(error)})"
            self._env = env = make()
        return env

    def _cannot(self, reason: str) -> ConfigError:
        return ConfigError(
            f"--video: {self!r} cannot be filmed, because {reason}{self._refusal}. Made with render_mode='rgb_array', "
            "it must return a uint8 array of shape (height, width, 3)"
        )


@contextlib.contextmanager
def filming(env: FilmedEnv, path: pathlib.Path) -> Iterator[Film]:
    """Gives a function that adds a frame. The file appears, or replaces another, only once it is whole."""
    if path.suffix.lower() not in ENCODINGS:
        raise ConfigError(f"--video must end in {', '.join(ENCODINGS)}, unlike {path}")
    if path.is_dir():
        raise ConfigError(f"--video: {path} is a folder")
    ffmpeg = import_extra("imageio_ffmpeg", extra="video", purpose="--video").get_ffmpeg_exe()
    # ffmpeg would read a relative name such as `a:b/c.mp4` or `-a/b.mp4` as a protocol or a flag.
    draft = path.absolute().with_name(f".draft-{os.getpid()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    try:
        with contextlib.closing(_Encoder(ffmpeg, draft)) as encoder:
            yield lambda obs: encoder.add(env.picture(obs), env.fps)
        if encoder.failed:
            raise FlowrlError(f"ffmpeg could not write {path}")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Encoder:
    """Pipes pictures to ffmpeg. imageio's own writer runs Python in a fork, which JAX's threads can deadlock."""

    def __init__(self, ffmpeg: str, path: pathlib.Path) -> None:
        self.failed = False
        self._ffmpeg = ffmpeg
        self._path = path
        self._process: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, picture: NDArray[np.uint8], fps: float) -> None:
        if self._process is None:
            height, width, _ = self._shape = picture.shape
            source = f"-y -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
            arguments = f"{source} {ENCODINGS[self._path.suffix.lower()]}".split()
            self._process = subprocess.Popen([self._ffmpeg, *arguments, self._path], stdin=subprocess.PIPE)
        if picture.shape != self._shape:
            raise ConfigError(f"--video: the env's pictures changed their shape, from {self._shape} to {picture.shape}")
        with contextlib.suppress(BrokenPipeError):  # Its exit status tells.
            assert self._process.stdin is not None
            self._process.stdin.write(picture.tobytes())

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()
            self.failed = self._process.returncode != 0
