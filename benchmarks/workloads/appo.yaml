# CartPole as ordinary Python envs: 2 Ray workers x 32 envs x 32 steps, each batch of 1,024 trained on once.
plan: appo
env: CartPole-v1
native_vector: false
num_workers: 2
envs_per_worker: 32
fragment_length: 32
batch_rows: 1024
epochs: 1
minibatches: 1
hidden_sizes: [64, 64]
normalize_obs: false
normalize_rewards: false
stop_seconds: 20
