# PPO for Atari, after Schulman et al. (2017).
plan: ppo
env: ALE/Pong-v5
clip_rewards: true
normalize_rewards: false
hidden_sizes: []
envs_per_worker: 8
fragment_length: 128
epochs: 3
minibatches: 4
clip: 0.1
entropy_weight: 0.01
learning_rate: 2.5e-4
decay_updates: 117_000
stop_env_steps: 10_000_000
