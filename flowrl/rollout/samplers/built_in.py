"""Chooses the sampler that suits a worker's envs."""

from __future__ import annotations

from flowrl.rollout.context import WorkerContext
from flowrl.rollout.policy_cache import PolicyCache
from flowrl.rollout.sampler import Sampler
from flowrl.rollout.samplers.compiled.sampler import CompiledSampler
from flowrl.rollout.samplers.multi_agent import MultiAgentSampler
from flowrl.rollout.samplers.remote import RemoteSampler
from flowrl.rollout.samplers.vector import VectorSampler
from flowrl.rollout.single_policy import SinglePolicy


def built_in_sampler(context: WorkerContext, policies: SinglePolicy | PolicyCache) -> Sampler:
    if isinstance(policies, PolicyCache):
        return MultiAgentSampler(context, policies)
    if context.spec.remote_envs is not None:
        return RemoteSampler(context, policies)
    return (CompiledSampler if context.spec.env.compiled else VectorSampler)(context, policies)
