# R2D2 on CartPole without its velocities.
plan: r2d2
env: flowrl/CartPoleNoVelocity-v1
observe_previous: true
