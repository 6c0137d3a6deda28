# DQN for Pong without a GPU. Frames of 44 x 44 pixels make the network six times cheaper than the usual 84 x 84.
plan: dqn
env: ALE/Pong-v5
env_kwargs: {img_height: 44, img_width: 44, repeat_action_probability: 0.0}  # No sticky actions, as in the DQN papers.
hidden_sizes: []
envs_per_worker: 8
fragment_length: 8
capacity: 200_000
warmup_rows: 10_000
batch_size: 64
updates_per_sample: 8
rows_per_env_step: 8
n_step: 4
priority_alpha: 0.5
learning_rate: 3.0e-4
decay_updates: 200_000
final_learning_rate: 5.0e-5
target_every_updates: 250
epsilon_end: 0.01
epsilon_env_steps: 80_000
eval_every_updates: 12_500
eval_episodes: 20
stop_env_steps: 3_000_000
