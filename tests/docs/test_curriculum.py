"""The curriculum example."""

import itertools

import flowrl
from docs.examples import curriculum
from flowrl.testing import check_operator


def make_plan(**settings):
    sizes = {"envs_per_worker": 4, "fragment_length": 32, "epochs": 4, "minibatches": 1, "hidden_sizes": ()}
    config = curriculum.CurriculumConfig(num_workers=2, executor="inline", learning_rate=0.05, **sizes, **settings)
    return curriculum.plan(config)


def lengths_by_env(results):
    """The ledges that each env has played on, in order."""
    seen = {}
    for episode in (episode for result in results for episode in result.episodes):
        seen.setdefault((episode.worker, episode.env), []).append(episode.info["length"])
    return {env: [length for length, _ in itertools.groupby(lengths)] for env, lengths in seen.items()}


def test_every_env_of_every_worker_moves_up_and_stays_there_after_a_resume(tmp_path):
    envs, results = list(itertools.product(range(2), range(4))), []
    with flowrl.start(make_plan(final_length=4), run_dir=tmp_path) as run:
        results += itertools.islice(run, 40)
        run.save()
    assert lengths_by_env(results) == {env: [1, 2, 4] for env in envs}

    with flowrl.start(make_plan(final_length=8), run_dir=tmp_path, resume=True) as run:
        resumed = list(itertools.islice(run, 10))
    assert lengths_by_env(resumed) == {env: [4, 8] for env in envs}


def test_it_moves_only_when_fifty_episodes_at_the_current_length_pass_the_threshold():
    def result(wins, losses, length):
        rewards = [0.0] * losses + [1.0] * wins
        return flowrl.TrainResult(episodes=tuple(flowrl.Episode(r, 1, info={"length": length}) for r in rewards))

    class Workers:
        def set_env_params(self, length):
            asked.append(length)

    def lengths_set(*results):
        asked.clear()
        list(operator(results))
        return asked

    asked = []
    operator = curriculum.Curriculum(Workers(), curriculum.CurriculumConfig(threshold=0.8))
    assert lengths_set(result(49, 0, 1)) == []
    assert lengths_set(result(40, 10, 1)) == []
    assert lengths_set(result(41, 9, 1), result(50, 0, 1)) == [2]
    assert lengths_set(result(25, 0, 1), result(25, 0, 1), result(50, 0, 2)) == [2, 4]
    assert len(check_operator(operator, [result(30, 0, 1), result(30, 0, 1), result(50, 0, 2)])) == 3
