from criproxy.features.pulls.scheduling.registries import MAX_KNOWN, Registries


def test_cool_downs_double_up_to_a_limit_and_a_success_resets_them():
    registries, now, lengths = Registries(), 0, []
    for _ in range(6):
        lengths.append(registries.cool_down("r", 0, now))
        assert registries.cool_down("r", 0, now + 1) is None
        now += lengths[-1]
        assert not registries.cooling_seconds("r", 0, now)
    assert lengths == [10, 20, 40, 80, 160, 160]
    registries.served("r", 0)
    assert registries.cool_down("r", 0, now) == 10


def test_only_so_many_registries_are_remembered():
    registries = Registries()
    for n in range(2 * MAX_KNOWN):
        registries.cool_down(str(n), 0, 0)
    assert len(registries.cooling(0)) == MAX_KNOWN
