"""Seeded damage to bytes and to JSON values."""

import copy

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 1.5, 2**31, 2**53 - 1, 2**53, 2**64, 10**100, 1e308),
    *(float("nan"), float("inf"), "", " ", "*", ">", "a.b", "a\n", "\r\n", "\0", "\ud800", "é"),
    *("0" * 32, "x" * 129, "/[", "1.0.0.0.0", "1.999999999999999.0.0.0", "live", "none"),
    *([], [[]], [None], ["a"], {}, {"": ""}, {"agent": None}),
]
_INSERTS = [
    *(b"\n", b"\r", b" ", b"=", b".", b"\0", b"\xff", b"\xef\xbb\xbf", b"+", b"/", b"-", b"_"),
    *(b"A", b"0", b'"', b"\\", b",", b":", b"@", b"?", b"#", b"%", b"[", b"]", b"{", b"}", b"*"),
]


def damaged(data, chance):
    """Other bytes than these. Parsers are most lenient at the ends of their parts."""
    ends = [0, len(data), *(n + d for n, c in enumerate(data) if c in b".\n" for d in (-1, 0, 1))]
    while True:
        at = max(0, chance.choice([chance.choice(ends), chance.randrange(len(data))]))
        head, tail, span = data[:at], data[at:], chance.choice([1, 1, 2, 40])
        flipped = bytes(c ^ 1 << chance.randrange(8) for c in tail[:1])
        result = head + chance.choice(
            [
                flipped + tail[1:],
                chance.choice(_INSERTS) + tail,
                chance.choice(_INSERTS) + tail[1:],
                tail[span:],
                tail[:span] + tail,
                tail[:span].swapcase() + tail[span:],
                b"",
            ]
        )
        if result != data:
            return result


def altered(mapping, chance, keys=None):
    """A copy in which one value, at any depth under one of the keys, is odd or missing."""
    parent = result = copy.deepcopy(mapping)
    key = chance.choice(keys or list(mapping))
    while isinstance(child := parent.get(key), dict | list) and child and chance.random() < 0.7:
        if isinstance(child, dict):
            parent, key = child, chance.choice(list(child))
        elif isinstance(child[0], dict):
            parent, key = child[0], chance.choice(list(child[0]))
        else:
            child[0] = chance.choice(ODD_VALUES)
            return result
    if chance.random() < 0.1:
        parent.pop(key, None)
    else:
        parent[key] = chance.choice(ODD_VALUES)
    return result
