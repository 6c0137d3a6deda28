# Ape-X for classic control.
# Small tasks need many updates rather than large ones, so it trains on as many rows as the defaults do, in four times
# as many updates.
plan: apex
env: CartPole-v1
batch_size: 128
updates_per_sample: 16
broadcast_every_updates: 16
eval_every_updates: 1_000
