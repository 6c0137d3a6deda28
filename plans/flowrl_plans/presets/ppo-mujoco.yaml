# PPO for MuJoCo, over 1,000,000 env steps.
plan: ppo
env: Hopper-v5
envs_per_worker: 8
fragment_length: 256
epochs: 10
minibatches: 16
gamma: 0.995
initial_std: 0.5
learning_rate: 3.0e-4
decay_updates: 78_000
stop_env_steps: 1_000_000
