"""The example with a network and a loss of the user's own."""

from docs.examples import own_network
from flowrl import Tap
from flowrl.testing import PROBES, check_probe


def test_its_network_and_loss_learn_the_right_values_and_actions():
    sizes = {"width": 16, "envs_per_worker": 8, "fragment_length": 8, "epochs": 2, "minibatches": 1}
    settings = {"env": PROBES["matching_action"], "gamma": 0.5, "normalize_rewards": False, "learning_rate": 0.01}
    plan = own_network.plan(own_network.OwnConfig(executor="inline", **sizes, **settings))
    results = []
    check_probe(plan | Tap(results.append), gamma=0.5, updates=300)
    assert isinstance(plan.resources["learner"].module(), own_network.Residual)
    assert results[-1].metrics.keys() == {"loss", "value_loss", "drift", "gradient_norm"}
    assert max(result.metrics["drift"] for result in results) > 0
