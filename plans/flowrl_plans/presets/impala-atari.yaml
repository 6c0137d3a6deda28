# IMPALA for Atari, after Espeholt et al. (2018).
plan: impala
env: ALE/Pong-v5
clip_rewards: true
normalize_rewards: false
cnn: impala
hidden_sizes: []
envs_per_worker: 16
fragment_length: 20
batch_rows: 640
entropy_weight: 0.01
learning_rate: 6.0e-4
max_gradient_norm: 40
decay_updates: 78_000
stop_env_steps: 50_000_000
