import collections

import numpy as np
import pytest

from flowrl import Actors, Batch, Episode
from flowrl.runtime.wire import MAX_INLINE_BYTES, pack, unpack
from tests.runtime.toys import Probe

ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3),
    np.arange(6).reshape(2, 3).T,
    np.arange(10, dtype=">u2")[::3],
    np.array(True),
    np.zeros((0, 3)),
    np.broadcast_to(np.float16(2), (2, 2)),
]


@pytest.mark.parametrize("array", ARRAYS)
def test_a_small_array_keeps_its_values_its_type_and_whether_it_can_be_written(array):
    message = pack(array)
    assert isinstance(message, bytes)
    np.testing.assert_array_equal(unpack(message), array, strict=True)
    assert unpack(message).flags.writeable == array.flags.writeable


def test_a_fragment_with_its_episodes_goes_as_bytes():
    batch = Batch(obs={"at": np.ones((3, 2, 4))}, reward=np.ones((2, 2)), policy="cat")
    message = pack((batch, [Episode(1.5, 2)], np.float32(3)))
    assert isinstance(message, bytes)
    copy, episodes, number = unpack(message)
    np.testing.assert_array_equal(copy.obs["at"], batch.obs["at"])
    assert (copy.policy, episodes, number) == ("cat", [Episode(1.5, 2)], 3)


@pytest.mark.parametrize(
    "value",
    [
        [np.zeros(MAX_INLINE_BYTES // 2 + 1, np.uint8) for _ in range(2)],
        np.array(["text"]),
        np.ma.masked_array([1, 2], [True, False]),
        Probe,
        Probe(0),
        collections.defaultdict(Probe),
        {"function": lambda: 1},
    ],
)
def test_large_arrays_and_users_own_things_are_left_to_ray(value):
    (left,) = pack(value)
    assert left is value


def test_references_and_local_classes_still_reach_an_actor_and_come_back(ray):
    import ray as library

    class Echo:
        def __init__(self, index):
            pass

        def echo(self, value):
            return value

    with Actors(Echo, count=1) as actors:
        [(reference,), (echo,)] = [actors.call_all("echo", value) for value in (library.put(7), Echo(0))]
    assert library.get(reference) == 7
    assert isinstance(echo, Echo)
