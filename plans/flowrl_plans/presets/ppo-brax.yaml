# Brax's envs. Many envs and short fragments suit compiled physics.
plan: ppo
env: brax/inverted_pendulum
envs_per_worker: 128
fragment_length: 32
epochs: 4
minibatches: 16
