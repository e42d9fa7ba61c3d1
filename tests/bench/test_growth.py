"""The growth part runs. No test asserts a time."""

from capneg_ops.bench import growth


def test_each_size_is_held_against_a_tenth_of_it_in_both_ways():
    rows = growth.measure(quick=True)
    assert [row.baseline for row in rows[::2]] == ["10 tools", "3 patterns", "20 rules"]
    assert len({row.name for row in rows}) == 6
