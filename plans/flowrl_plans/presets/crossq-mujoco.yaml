# CrossQ for MuJoCo, after Bhatt et al. (2024).
plan: crossq
env: Walker2d-v5
critic_hidden_sizes: [2048, 2048]
warmup_rows: 5_000
batch_size: 256
rows_per_env_step: 256
eval_every_updates: 5_000
stop_env_steps: 1_000_000
