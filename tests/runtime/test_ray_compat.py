"""These fail when a later Ray moves a private part that flowrl uses."""

import queue
import signal
import subprocess

import pytest

from flowrl.runtime import ray_compat


@pytest.mark.parametrize(
    "patch",
    [
        ray_compat.loopback_only,
        ray_compat.without_dashboard,
        ray_compat.without_autoscaler,
        ray_compat.without_crash_handler,
        ray_compat.keeping_loopback_address,
        ray_compat.logging_ray_notices,
        lambda: ray_compat.marking_processes({}),
    ],
)
def test_ray_still_has_what_is_patched(patch):
    with patch() as entered:  # It raises AttributeError if the target is gone.
        assert entered is None


def test_rays_private_calls_answer_as_its_public_ones_do(ray):
    import ray as library

    class Facts:
        def get(self):
            return library.get_runtime_context().get_actor_id(), ray_compat.in_actor()

    node = library.get_runtime_context().get_node_id()
    actor = library.remote(Facts).options(num_cpus=0, scheduling_strategy=ray_compat.preferring(node)).remote()
    replies = queue.Queue()
    ray_compat.on_completed(ref := actor.get.remote(), replies.put)
    assert replies.get(timeout=60) == library.get(ref) == (ray_compat.actor_id(actor), True)
    assert not ray_compat.in_actor()
    assert ray_compat.free_resources().keys() == {node}
    library.kill(actor)


def test_a_users_own_task_on_the_private_ray_can_terminate_what_it_starts(ray):
    import ray as library

    def start_and_terminate():
        with subprocess.Popen(["sleep", "30"]) as child:
            child.terminate()
            return child.wait()

    assert library.get(library.remote(start_and_terminate).options(num_cpus=0).remote()) == -signal.SIGTERM
