# PPO for classic control: its defaults, on Acrobot.
plan: ppo
env: Acrobot-v1
stop_env_steps: 200_000
