"""flowrl's built-in plans. Each is a function of its config, wired from flowrl's public API alone."""

from flowrl_plans.a2c import A2CConfig, a2c
from flowrl_plans.a3c import A3CConfig, a3c
from flowrl_plans.apex import ApexConfig, apex
from flowrl_plans.apex_ddpg import ApexDDPGConfig, apex_ddpg
from flowrl_plans.appo import APPOConfig, appo
from flowrl_plans.ddpg import DDPGConfig, ddpg
from flowrl_plans.dqn import DQNConfig, dqn
from flowrl_plans.impala import IMPALAConfig, impala
from flowrl_plans.league import LeagueConfig, league
from flowrl_plans.pg import PGConfig, pg
from flowrl_plans.ppo import PPOConfig, ppo
from flowrl_plans.ppo_dqn import PPODQNConfig, ppo_dqn
from flowrl_plans.r2d2 import R2D2Config, r2d2
from flowrl_plans.sac import SACConfig, sac
from flowrl_plans.td3 import TD3Config, td3

__all__ = [
    "A2CConfig",
    "A3CConfig",
    "APPOConfig",
    "ApexConfig",
    "ApexDDPGConfig",
    "DDPGConfig",
    "DQNConfig",
    "IMPALAConfig",
    "LeagueConfig",
    "PGConfig",
    "PPOConfig",
    "PPODQNConfig",
    "R2D2Config",
    "SACConfig",
    "TD3Config",
    "a2c",
    "a3c",
    "apex",
    "apex_ddpg",
    "appo",
    "ddpg",
    "dqn",
    "impala",
    "league",
    "pg",
    "ppo",
    "ppo_dqn",
    "r2d2",
    "sac",
    "td3",
]
