# Ape-X for Atari, after Horgan et al. (2018).
plan: apex
env: ALE/Pong-v5
clip_rewards: true
hidden_sizes: []
fragment_length: 50
capacity: 2_000_000
warmup_rows: 50_000
updates_per_sample: 1
rows_per_env_step: 1
learning_rate: 6.25e-5
target_every_updates: 2_500
eval_every_updates: 5_000
