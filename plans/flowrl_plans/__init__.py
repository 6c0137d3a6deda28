"""flowrl's built-in plans. Each is a function of its config, wired from flowrl's public API alone."""

from flowrl_plans.apex import ApexConfig, apex
from flowrl_plans.appo import APPOConfig, appo
from flowrl_plans.dqn import DQNConfig, dqn
from flowrl_plans.ppo import PPOConfig, ppo

__all__ = ["APPOConfig", "ApexConfig", "DQNConfig", "PPOConfig", "apex", "appo", "dqn", "ppo"]
