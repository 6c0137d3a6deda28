"""Decodes the images that Minari stores as JPEG.

Minari itself lets Pillow guess each image's format, and for some formats Pillow starts another program.
"""

from __future__ import annotations

import io

import gymnasium as gym
import numpy as np

from flowrl.envs.spaces import LeafSpace, Space, map_space
from flowrl.trees import Array, Tree


def undecoded(space: Space) -> Space:
    """The space with which Minari's storages hand over each image's stored bytes as they are."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: undecoded(part) for key, part in space.items()})
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(undecoded, space.spaces))
    return gym.Space() if is_image_space(space) else space


def decoded(space: Space, stored: Tree) -> Tree:
    """What was read with `undecoded(space)`, as values of `space`. Raises Pillow's error for anything but a JPEG."""
    return map_space(_images, space, stored)


def _images(space: LeafSpace, stored: Tree) -> Tree:
    from minari.dataset.minari_storage import is_image_space
    from PIL import Image

    # Earlier versions of Minari stored plain pixels, and their metadata does not say so.
    if not is_image_space(space) or (isinstance(stored, np.ndarray) and stored.ndim > 2):
        return stored
    wanted = space.shape or ()
    images: Array = np.empty((len(stored), *wanted), np.uint8)
    for step, content in enumerate(stored):
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            shape = (image.height, image.width, len(image.getbands()))
            if shape != (*wanted, 1)[:3]:
                raise ValueError(f"the image at step {step} has the shape {shape}, but its space is {space}")
            images[step] = np.asarray(image)
    return images
