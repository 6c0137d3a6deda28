# APPO for Atari, with PPO's settings.
plan: appo
env: ALE/Pong-v5
clip_rewards: true
normalize_rewards: false
hidden_sizes: []
envs_per_worker: 16
epochs: 2
clip: 0.1
entropy_weight: 0.01
learning_rate: 2.5e-4
stop_env_steps: 10_000_000
