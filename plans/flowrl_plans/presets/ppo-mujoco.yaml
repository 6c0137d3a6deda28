# PPO for MuJoCo, over 1,000,000 env steps.
plan: ppo
env: Hopper-v5
envs_per_worker: 4
fragment_length: 512
epochs: 10
minibatches: 32
learning_rate: 3.0e-4
decay_updates: 156_000
stop_env_steps: 1_000_000
