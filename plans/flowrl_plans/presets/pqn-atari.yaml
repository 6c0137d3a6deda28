# PQN for Atari, after Gallici et al. (2025).
plan: pqn
env: ALE/Pong-v5
clip_rewards: true
normalize_rewards: false
hidden_sizes: []
envs_per_worker: 128
fragment_length: 32
epochs: 2
minibatches: 32
q_lambda: 0.65
learning_rate: 2.5e-4
epsilon_end: 0.001
epsilon_env_steps: 1_000_000
eval_every_updates: 6_400
stop_env_steps: 10_000_000
