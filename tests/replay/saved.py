"""Saves and loads one shard whole."""

from flowrl.replay.rows import deal, pieces
from flowrl.replay.streamed import StreamedArray, map_streamed


def saved_rows(shard):
    return map_streamed(StreamedArray.whole, shard.dump()["rows"])


def load_rows(shard, rows):
    """Returns how many valid rows the shard then holds."""
    for piece in pieces(deal([rows], 1)[0], shard._ring.slots):
        shard.load("policy", 1.0, piece)
    return shard.rows()
