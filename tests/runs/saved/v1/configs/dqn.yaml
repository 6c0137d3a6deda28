# The same settings are in each of this folder's files.
plan: dqn
env: CartPole-v1
env-kwargs: {sutton_barto_reward: true}
hidden_sizes: [8, 4]
learning_rate: 3e-4
capacity: 1_000
fragment_length: 6
max_gradient_norm: 5
double: false
stop_env_steps: 1e6
