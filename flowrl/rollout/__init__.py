"""The rollout worker, and the resource that holds a group of them."""
