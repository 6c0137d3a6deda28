# Pong, which needs the atari extra: 2 Ray workers x 8 envs x 32 steps, each batch of 256 trained on once,
# one Nature CNN for the policy and the value. A step is 4 frames.
plan: appo
env: ALE/Pong-v5
num_workers: 2
envs_per_worker: 8
fragment_length: 32
batch_rows: 256
epochs: 1
minibatches: 1
hidden_sizes: []
clip_rewards: true
normalize_obs: false
normalize_rewards: false
learning_rate: 2.5e-4
stop_seconds: 40
