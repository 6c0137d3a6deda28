# SAC for MuJoCo, after Haarnoja et al. (2018).
plan: sac
env: Hopper-v5
warmup_rows: 10_000
batch_size: 256
rows_per_env_step: 256
learning_rate: 3.0e-4
temperature_rate: 3.0e-4
eval_every_updates: 5_000
stop_env_steps: 1_000_000
