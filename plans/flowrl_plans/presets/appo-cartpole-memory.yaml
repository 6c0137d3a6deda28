# APPO with an LSTM, on CartPole without its velocities.
plan: appo
env: flowrl/CartPoleNoVelocity-v1
memory: lstm
observe_previous: true
