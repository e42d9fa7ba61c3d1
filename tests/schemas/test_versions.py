from itertools import pairwise

import pytest

from capneg_schemas.documents import rank


def test_versions_are_ordered_by_their_numbers():
    ascending = (
        "0.3 1.0.0-1 1.0-alpha 1.0-alpha.1 1.0-rc2 1.0-rc10 1 1.0.1 1.9 1.10 2024-11-05 2025-06-18"
    )
    assert all(rank(lower) < rank(higher) for lower, higher in pairwise(ascending.split()))


@pytest.mark.parametrize(
    ("one", "other"), [("1.0", "1.0.0"), ("v2", "2.0+build5"), ("2.0rc1", "2.0-RC.1")]
)
def test_spellings_of_one_version_are_equal(one, other):
    assert rank(one) == rank(other)


@pytest.mark.parametrize("text", ["", "latest", "1.x", "1.*", ">=1", "1..2", "1\n", "٣", "1" * 65])
def test_other_text_is_no_version(text):
    with pytest.raises(ValueError, match="not a version"):
        rank(text)
