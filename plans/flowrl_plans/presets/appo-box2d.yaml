# APPO for LunarLander.
plan: appo
env: LunarLander-v3
gamma: 0.999
gae_lambda: 0.98
envs_per_worker: 16
fragment_length: 64
entropy_weight: 0.01
