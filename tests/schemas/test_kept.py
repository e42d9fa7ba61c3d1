"""A cache whose keys agents choose."""

import sys
from concurrent.futures import ThreadPoolExecutor

from capneg_schemas.kept import Kept


def test_a_value_is_made_once_while_it_is_kept():
    made = []
    kept = Kept(lambda key: made.append(key) or key.upper(), len, 10)
    assert [kept[key] for key in ("a", "b", "a")] == ["A", "B", "A"]
    assert made == ["a", "b"]


def test_what_is_too_large_is_made_and_puts_nothing_out():
    kept = Kept(str.upper, len, 3)
    assert (kept["a"], kept["long"], list(kept)) == ("A", "LONG", ["a"])


def test_threads_get_the_right_values_and_keep_within_the_bound():
    kept = Kept(str, lambda _: 10, 100)

    def use(start):
        return all(kept[n % 50] == str(n % 50) and len(kept) <= 10 for n in range(start, 3000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(use, range(4)))
    finally:
        sys.setswitchinterval(interval)
