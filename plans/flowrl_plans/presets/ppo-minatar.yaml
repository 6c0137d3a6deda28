# PPO for MinAtar's games as compiled envs, flattened. The learning rate falls to 0 over 10 million env steps.
plan: ppo
env: gymnax/Breakout-MinAtar
envs_per_worker: 64
epochs: 3
minibatches: 8
learning_rate: 3.0e-3
decay_updates: 30_000
# The last bricks are found only by trying, so the policy keeps much entropy.
entropy_weight: 0.1
gae_lambda: 0.7
stop_env_steps: 10_000_000
