# PQN for classic control, after Gallici et al. (2025), with normalized rewards for their fixed scale of 0.1.
plan: pqn
env: CartPole-v1
hidden_sizes: [256, 256]
learning_rate: 1.0e-4
decay_updates: 15_625
stop_env_steps: 500_000
