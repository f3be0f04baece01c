from criproxy.features.pulls.scheduling.registries import MAX_KNOWN, Registries


def test_only_so_many_registries_are_remembered():
    registries = Registries()
    for n in range(2 * MAX_KNOWN):
        registries.note_rate_limit(str(n), 0, 0)
    assert len(registries.cooling(0)) == MAX_KNOWN
