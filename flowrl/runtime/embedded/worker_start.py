"""Each worker process of a private Ray imports this as it starts, also one that runs the user's own Ray tasks."""

from flowrl.runtime.embedded.shielding import unshield_children

unshield_children()
