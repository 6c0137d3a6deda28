# PPO for MinAtar's Space Invaders, which learns faster on raw pictures and with less entropy than ppo-minatar has.
plan: ppo
env: gymnax/SpaceInvaders-MinAtar
envs_per_worker: 64
epochs: 3
minibatches: 8
learning_rate: 3.0e-3
decay_updates: 30_000
entropy_weight: 0.01
normalize_obs: false
stop_env_steps: 10_000_000
