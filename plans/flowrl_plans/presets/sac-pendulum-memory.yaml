# SAC with a GRU, on Pendulum without its velocity.
plan: sac
env: flowrl/PendulumNoVelocity-v1
memory: gru
observe_previous: true
hidden_sizes: [128, 128]
rows_per_env_step: 64
updates_per_sample: 16
