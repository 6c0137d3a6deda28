# CartPole as a compiled env: 16 envs x 128 steps, 4 epochs x 4 minibatches, separate 64x64 nets.
plan: ppo
env: gymnax/CartPole-v1
envs_per_worker: 16
fragment_length: 128
epochs: 4
minibatches: 4
hidden_sizes: [64, 64]
learning_rate: 3e-4
normalize_obs: false
normalize_rewards: false
stop_seconds: 20
