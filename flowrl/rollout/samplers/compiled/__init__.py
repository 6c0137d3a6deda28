"""The sampler for compiled envs, which makes a whole fragment in one compiled call."""
