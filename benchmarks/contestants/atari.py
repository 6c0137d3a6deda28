"""The Atari env of every contestant: ale-py's vector env, which does the usual preprocessing in C++."""

from __future__ import annotations

from typing import Any


def game_options(env_id: str) -> dict[str, Any]:
    """As flowrl makes `ALE/Pong-v5`: sticky actions, and one thread. Skipping and stacking 4 frames are defaults."""
    game = env_id.removeprefix("ALE/").removesuffix("-v5").lower()
    return {"game": game, "repeat_action_probability": 0.25, "reward_clipping": False, "num_threads": 1}
