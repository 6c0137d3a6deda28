# PQN for MinAtar's games as compiled envs, flattened. The learning rate falls to 0 over 10 million env steps.
plan: pqn
env: gymnax/Breakout-MinAtar
envs_per_worker: 128
fragment_length: 32
epochs: 2
minibatches: 16
learning_rate: 1.0e-3
decay_updates: 78_000
epsilon_end: 0.05
epsilon_env_steps: 1_000_000
eval_every_updates: 1_600
stop_env_steps: 10_000_000
