# PPO for LunarLander.
plan: ppo
env: LunarLander-v3
gamma: 0.999
gae_lambda: 0.98
epochs: 4
minibatches: 16
entropy_weight: 0.01
