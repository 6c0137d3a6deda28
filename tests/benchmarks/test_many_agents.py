import importlib
import pathlib

import flowrl
from flowrl_plans import APPOConfig, appo


def test_the_growth_benchmark_gives_every_policy_weights_of_its_own(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "benchmarks")
    many_agents = importlib.import_module("many_agents")
    plan = appo(APPOConfig(env=many_agents.CARTS, policies="separate"))
    store = plan.resources["policies"]
    store.add("unused")

    def has_weights():
        return {own["name"]: own["weights"] is not None for own in store.get_state()["policies"]}

    with flowrl.start(plan, executor="inline"):
        assert not has_weights()["unused"]
        many_agents.give_weights(store)
        assert list(has_weights().values()) == [True] * 3
