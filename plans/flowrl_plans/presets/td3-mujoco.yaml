# TD3 for MuJoCo, after Fujimoto et al. (2018).
plan: td3
env: Hopper-v5
warmup_rows: 10_000
hidden_sizes: [400, 300]
batch_size: 100
rows_per_env_step: 100
eval_every_updates: 5_000
stop_env_steps: 1_000_000
