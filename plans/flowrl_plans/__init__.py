"""flowrl's built-in plans. Each is a function of its config, wired from flowrl's public API alone."""

from flowrl_plans.a2c import A2CConfig, a2c
from flowrl_plans.a3c import A3CConfig, a3c
from flowrl_plans.apex import ApexConfig, apex
from flowrl_plans.apex_ddpg import ApexDDPGConfig, apex_ddpg
from flowrl_plans.appo import APPOConfig, appo
from flowrl_plans.bc import BCConfig, bc
from flowrl_plans.cql import CQLConfig, cql
from flowrl_plans.crossq import CrossQConfig, crossq
from flowrl_plans.ddpg import DDPGConfig, ddpg
from flowrl_plans.dqn import DQNConfig, dqn
from flowrl_plans.impala import IMPALAConfig, impala
from flowrl_plans.iql import IQLConfig, iql
from flowrl_plans.league import LeagueConfig, league
from flowrl_plans.marwil import MARWILConfig, marwil
from flowrl_plans.pg import PGConfig, pg
from flowrl_plans.ppo import PPOConfig, ppo
from flowrl_plans.ppo_dqn import PPODQNConfig, ppo_dqn
from flowrl_plans.pqn import PQNConfig, pqn
from flowrl_plans.r2d2 import R2D2Config, r2d2
from flowrl_plans.sac import SACConfig, sac
from flowrl_plans.td3 import TD3Config, td3
from flowrl_plans.td3_bc import TD3BCConfig, td3_bc
from flowrl_plans.tqc import TQCConfig, tqc

__all__ = [
    "A2CConfig",
    "A3CConfig",
    "APPOConfig",
    "ApexConfig",
    "ApexDDPGConfig",
    "BCConfig",
    "CQLConfig",
    "CrossQConfig",
    "DDPGConfig",
    "DQNConfig",
    "IMPALAConfig",
    "IQLConfig",
    "LeagueConfig",
    "MARWILConfig",
    "PGConfig",
    "PPOConfig",
    "PPODQNConfig",
    "PQNConfig",
    "R2D2Config",
    "SACConfig",
    "TD3BCConfig",
    "TD3Config",
    "TQCConfig",
    "a2c",
    "a3c",
    "apex",
    "apex_ddpg",
    "appo",
    "bc",
    "cql",
    "crossq",
    "ddpg",
    "dqn",
    "impala",
    "iql",
    "league",
    "marwil",
    "pg",
    "ppo",
    "ppo_dqn",
    "pqn",
    "r2d2",
    "sac",
    "td3",
    "td3_bc",
    "tqc",
]
