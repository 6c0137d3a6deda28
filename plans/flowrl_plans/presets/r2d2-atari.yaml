# R2D2 for Atari, after Kapturowski et al. (2019).
plan: r2d2
env: ALE/Pong-v5
observe_previous: true
memory_size: 512
hidden_sizes: [512]
gamma: 0.997
fragment_length: 80
burn_in: 40
capacity: 2_000_000
warmup_rows: 50_000
batch_size: 5_120
updates_per_sample: 1
rows_per_env_step: 1
learning_rate: 1.0e-4
target_every_updates: 2_500
eval_every_updates: 2_500
