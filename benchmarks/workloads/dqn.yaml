# CartPole as ordinary Python envs: 16 envs, 8 updates of 64 rows for every 32 env steps, uniform replay, a plain 64x64 net.
plan: dqn
env: CartPole-v1
native_vector: false
envs_per_worker: 16
fragment_length: 2
batch_size: 64
updates_per_sample: 8
rows_per_env_step: 16
n_step: 1
priority_alpha: 0
double: false
dueling: false
hidden_sizes: [64, 64]
eval_every_updates: 0
stop_seconds: 20
