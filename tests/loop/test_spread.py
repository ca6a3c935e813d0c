from random import Random

from lightning_rl.loop.guided_source import spread_evenly


def test_every_stretch_of_the_order_of_imitation_has_each_kind_in_its_share():
    kinds = [[(name, number) for number in range(size)] for name, size in (("common", 90), ("rare", 10))]
    order = spread_evenly(kinds, Random(0))
    assert sorted(order) == kinds[0] + kinds[1]
    assert [sum(name == "rare" for name, _ in order[start : start + 10]) for start in range(0, 100, 10)] == [1] * 10
    assert order != spread_evenly(kinds, Random(1))
