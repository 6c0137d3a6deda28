# CartPole as ordinary Python envs: 16 envs x 128 steps, 4 epochs x 4 minibatches, separate 64x64 nets.
# Two Ray workers share the envs, which is the faster way on two cores.
plan: ppo
env: CartPole-v1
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
