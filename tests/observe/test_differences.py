from lightning_rl.observe.differences import differing_settings


def test_only_settings_that_differ_and_can_matter_are_named():
    slow = {"port": 1, "seed": 0, "learner": {"learning_rate": 1e-4, "kl": 0}, "reward_weights": {}}
    fast = {"port": 2, "seed": 0, "learner": {"learning_rate": 1e-3, "kl": 0.0}, "reward_weights": {"style": 0.5}}
    assert differing_settings({"slow": slow, "fast": fast}) == {
        "learner.learning_rate": {"slow": 1e-4, "fast": 1e-3},
        "reward_weights.style": {"slow": None, "fast": 0.5},
    }
    assert differing_settings({"slow": slow}) == differing_settings({}) == {}
