# DQN for classic control with sparse rewards, on MountainCar.
plan: dqn
env: MountainCar-v0
normalize_obs: true
gamma: 0.98
n_step: 5
epsilon_env_steps: 30_000
eval_every_updates: 2_000
stop_env_steps: 200_000
