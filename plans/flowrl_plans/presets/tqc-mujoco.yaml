# TQC for MuJoCo, after Kuznetsov et al. (2020). They drop 5 quantiles for Hopper, 0 for HalfCheetah, and else 2.
plan: tqc
env: Walker2d-v5
critics: 5
critic_hidden_sizes: [512, 512, 512]
warmup_rows: 10_000
batch_size: 256
rows_per_env_step: 256
learning_rate: 3.0e-4
temperature_rate: 3.0e-4
eval_every_updates: 5_000
stop_env_steps: 1_000_000
