# The ppo workload on Hopper, which needs the mujoco extra.
plan: ppo
env: Hopper-v5
native_vector: false
num_workers: 2
envs_per_worker: 8
fragment_length: 128
epochs: 4
minibatches: 4
hidden_sizes: [64, 64]
learning_rate: 3e-4
normalize_obs: false
normalize_rewards: false
stop_seconds: 20
