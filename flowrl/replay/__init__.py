"""Replay buffers: storage, priorities, shards and the schedule that paces them."""
