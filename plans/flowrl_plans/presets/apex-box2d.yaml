# Ape-X for LunarLander.
plan: apex
env: LunarLander-v3
hidden_sizes: [128, 128]
learning_rate: 5.0e-4
eval_every_updates: 1000
