# PPO with an LSTM, on CartPole without its velocities.
plan: ppo
env: flowrl/CartPoleNoVelocity-v1
memory: lstm
observe_previous: true
envs_per_worker: 64
fragment_length: 32
epochs: 4
minibatches: 4
