# Pendulum: 8 envs, 1 update of 256 rows for each env step, 256x256 nets.
plan: sac
env: Pendulum-v1
native_vector: false
envs_per_worker: 8
fragment_length: 1
batch_size: 256
updates_per_sample: 8
rows_per_env_step: 256
hidden_sizes: [256, 256]
learning_rate: 3e-4
eval_every_updates: 0
stop_seconds: 20
