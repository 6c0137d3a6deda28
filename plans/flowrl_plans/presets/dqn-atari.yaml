# DQN for Atari, after Hessel et al. (2018) without the distribution and the noisy layers.
plan: dqn
env: ALE/Pong-v5
clip_rewards: true
hidden_sizes: []
envs_per_worker: 8
capacity: 1_000_000
warmup_rows: 20_000
batch_size: 32
rows_per_env_step: 8
priority_alpha: 0.5
learning_rate: 6.25e-5
target_every_updates: 2_000
epsilon_end: 0.01
epsilon_env_steps: 250_000
eval_every_updates: 50_000
stop_env_steps: 50_000_000
