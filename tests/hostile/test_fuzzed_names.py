"""Versions, subjects, cursors and Redis URLs, against what they were built from."""

import random
import string
from urllib.parse import quote

import pytest
from packaging.version import Version

from capneg import InvalidInput
from capneg_schemas import wire
from capneg_schemas.documents import rank
from capneg_schemas.wire import Cursor
from capneg_workers.store.redis import check_redis_url, for_display, read_topology
from tests.support.damage import damaged
from tests.support.sweep import seeds

pytestmark = pytest.mark.sampled

TOKEN = set(string.ascii_letters + string.digits + "_-")


@pytest.fixture
def chances():
    return map(random.Random, range(seeds(1000, full=100_000, few=400)))


def spoiled(text, chance):
    return damaged(text.encode(), chance).decode("latin-1")


def version(chance):
    """In one of its spellings, and as PEP 440 has it."""
    release = chance.choices(["0", "1", "2", "9", "10", "01"], k=chance.randint(1, 3))
    early = chance.choice([[], [chance.choice(["a", "b", "rc"]), chance.choice(["1", "2", "10"])]])
    spelled = chance.choice(["", "v"]) + ".".join(release + ["0"] * chance.randint(0, 1))
    if early:
        spelled += chance.choice(["", "-"]) + chance.choice(["", "."]).join(early)
    spelled = chance.choice([spelled, spelled.upper(), f"{spelled}+build.{chance.randrange(9)}"])
    return spelled, Version(".".join(release) + "".join(early))


def test_versions_are_ordered_as_an_independent_library_orders_them(chances):
    for chance in chances:
        (one, ours), (other, theirs) = version(chance), version(chance)
        order = rank(one) < rank(other), rank(one) == rank(other), rank(one) > rank(other)
        assert order == (ours < theirs, ours == theirs, ours > theirs), (one, other)


def test_damaged_versions_are_refused_or_take_a_place_in_one_order(chances):
    ranks = {}
    for chance in chances:
        text = spoiled(version(chance)[0], chance)
        try:
            ranks[text] = rank(text)
        except ValueError as error:
            message = str(error)
            assert "is not a version" in message
    assert len(ranks) > 100
    for text in ranks:
        assert set(text) <= TOKEN - {"_"} | {".", "+"}
        assert rank(text.swapcase()) == rank(text.partition("+")[0]) == ranks[text]
    releases = [ranks[text].release for text in sorted(ranks, key=ranks.get)]
    assert releases == sorted(releases)


def agent(chance):
    return chance.choice("a7") + "".join(chance.choices("ab7_-", k=chance.choice([0, 3, 62])))


def test_a_subject_names_a_sender_only_if_it_is_exactly_that_senders(chances):
    for chance in chances:
        name = agent(chance)
        subject = wire.from_agent(name, "list_keys")
        assert wire.sender(subject) == (name, "list_keys")
        if found := wire.sender(other := spoiled(subject, chance)):
            assert other.split(".") == ["capneg", "v1", "from", *found]
            assert set("".join(found)) <= TOKEN


def test_a_reply_subject_counts_exactly_as_the_protocol_says(chances):
    for chance in chances:
        name = agent(chance)
        tail = ["x" * chance.choice([1, 22, 64]) for _ in range(chance.randint(0, 4))]
        sound = ".".join([wire.inbox(name), *tail])
        for subject in (sound, spoiled(sound, chance), sound.replace(".inbox", "a.inbox")):
            tokens = subject.split(".")
            is_own = tokens[:5] == ["capneg", "v1", "to", name, "inbox"] and 5 < len(tokens) <= 8
            is_plain = all(0 < len(each) <= 64 and set(each) <= TOKEN for each in tokens)
            assert wire.is_in_inbox(name, subject) == (is_own and is_plain), subject


def test_a_cursor_reads_back_and_a_damaged_one_is_refused_or_in_range(chances):
    for chance in chances:
        cursor = Cursor(*(chance.randrange(10 ** chance.randint(1, 15)) for _ in range(4)))
        assert Cursor.parse(str(cursor)) == cursor
        try:
            *places, partitions, confirmation = Cursor.parse(spoiled(str(cursor), chance))
            assert all(0 <= each < 2**53 for each in (*places, *partitions, confirmation or 0))
        except InvalidInput:
            continue


def password(chance):
    return "".join(f"qz{sign}" for sign in chance.choices(":/?@#%&=+, é[]", k=2)) + "qz"


def test_a_redis_url_reads_back_as_what_it_was_built_from(chances):
    for chance in chances:
        secret, other, master = (password(chance) for _ in range(3))
        hosts = [(chance.choice(["a", "b.c", "::1"]), chance.randint(1, 65535)) for _ in range(3)]
        listed = ",".join(f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in hosts)
        place = f"{listed}/{quote(master, safe='')}/3"
        url = f"redis+sentinel://me:{quote(secret, safe='')}@{place}"
        url += f"?sentinel_password={quote(other, safe='+')}"
        group = read_topology(url)
        assert (group.hosts, group.master, group.options["db"]) == (hosts, master, 3)
        assert (group.options["password"], group.sentinel_options["password"]) == (secret, other)
        assert for_display(url) == f"redis+sentinel://{place}"


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{}@a:1/0",
        "rediss://me:{}@a",
        "redis+cluster://:{}@a,b",
        "redis+sentinel://:{}@a/m",
    ],
)
def test_no_redis_url_shows_its_password_or_raises_anything_else(chances, form):
    for chance in chances:
        secret = password(chance)
        unquoted = form.format(secret)
        for url in (unquoted, spoiled(form.format(quote(secret, safe="")), chance)):
            try:
                check_redis_url(url)
                shown = for_display(url) if url == unquoted else ""
            except InvalidInput as error:
                shown = str(error)
            assert "qz" not in shown, url
