# CartPole as ordinary Python envs: 2 Ray workers x 16 envs x 32 steps, 2 prioritized shards, batches of 512,
# 4 rows trained for each env step, a dueling 64x64 net. Each request to a shard draws the rows of 16 updates.
plan: apex
env: CartPole-v1
native_vector: false
num_workers: 2
envs_per_worker: 16
fragment_length: 32
num_shards: 2
batch_size: 512
updates_per_sample: 16
rows_per_env_step: 4
hidden_sizes: [64, 64]
eval_every_updates: 0
stop_seconds: 20
