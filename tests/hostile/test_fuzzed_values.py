"""Whatever the parsers of URLs, addresses and commands accept, other parsers read the same way."""

import email
import email.policy
import email.utils
import ipaddress
import json
import posixpath
import random
import shlex
import shutil
import subprocess
import unicodedata
from urllib.parse import unquote, urlsplit

import httpx
import pytest

from capneg_schemas.values import parse_address, parse_command, parse_url
from tests.support.sweep import seeds

COUNT = seeds(30_000, full=300_000, few=600)
PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}

HONEST_URLS = [
    "https://docs.python.org/3/library/urllib.parse.html#url-parsing",
    "https://en.wikipedia.org/wiki/Go_(game)",
    "https://de.wikipedia.org/wiki/M%C3%BCnchen",
    "https://de.wikipedia.org/wiki/München",
    "https://api.github.com/repos/o/r/compare/v1.0...v1.1?per_page=100&q=a%2Fb+c",
    "https://web.archive.org/web/2020/https://example.com/a",
    "https://example.com/@scope/pkg/-/pkg-1.0.0.tgz",
    "https://example.com/My%20Files/100%25.pdf;v=1",
    "https://example.com/.well-known/agent-card.json",
    "https://example.com?next=https://other.example/../x&to=a@b.example",
    "HTTP://LOCALHOST:8080/a/./b/../c/",
    "http://10.0.0.7:3000/health",
    "http://[2001:db8::1]:8080/",
    "wss://my_service.3m.xn--mnchen-3ya.example/v1/chat:stream",
    "s3://my-bucket/logs/2026/",
]
URL_PIECES = [
    *"/\\.:@?#%;[]&=+~* \t\n\r\0|^`{'\"<-_0aAé\u3002\uff0f\u017fK",
    *("//", "..", "/../", "/./", "://", "%2e", "%2F", "%5c", "%25", "%00", "%20", "%41", "%c0%ae"),
    *(":80", ":443", ":0443", ":65536", "0x7f", ".1", "::", "evil.example", "e\u0301", "\u00ad"),
]
URL_STARTS = ["https://a.example", "http://127.1/", "http://0177.0.0.1/", "http://[::ffff:1.2.3.4]"]

HONEST_ADDRESSES = [
    *("ann@acme.example", "Ann.Lee+invoices@Mail.Acme.example", "o'brien@acme.example"),
    *("r&d@acme.example", "list-bounces+a=b.example@acme.example", "1_2@xn--mnchen-3ya.example"),
]
ADDRESS_PIECES = [
    *"@.,;:<>()[]\"\\ \t\n\r\0%!|/=?-+'#&*aAéK",
    *("=?utf-8?q?", "?=", "=40", "b@evil.example", "\r\nBcc:", ".."),
]

HONEST_COMMANDS = [
    "npm run test:unit -- --watch=false",
    "pytest -x -q tests/test_a.py::TestB::test_c -k 'not slow and (a or b)'",
    'pytest -m "not slow" tests/test_*.py tests/a.py::test[1-2]',
    "python3.12 -m pytest --cov=src --cov-report=term-missing:skip-covered",
    "go test ./... -run '^TestA$' -count=1",
    "cargo +nightly test --all-features -- --nocapture",
    "./gradlew :app:test --tests com.acme.ATest",
    "make -j4 test CFLAGS=-O2",
    "git diff HEAD~2..HEAD^ -- 'a b.txt' café.txt a\\ b",
    "git log --format=%h,%s @{u}",
    'git commit -m "Fix \\"it\\", at last\n\nIt costs \\$5."',
    "pytest tests/cafe\u0301.py tests/परीक्षण.py -k ✅",
    "npx jest@29 --testPathPattern=src/a",
]
COMMAND_PIECES = [
    *" \t\n\r'\"\\$`;&|<>(){}[]*?~^!#=%@:,.-/+aé\u00a0\u2028",
    *("''", '""', '\\"', "\\\\", "\\\n", "$(record)", "`record`", "$A", "${A}", "$'\\x41'", "$[1]"),
    *(" record ", "{a,b}", "{1..2}", "@{u}", " ~", "=~", ":~", "a~", " 2>a", "A=1 ", '"$"', "!!"),
]


def accepted(parse, starts, pieces):
    """Of the starts with a few pieces put in or characters cut out, those that parse."""
    dice, found = random.Random(0), {}
    for _ in range(COUNT):
        text = dice.choice(starts)
        for _ in range(dice.randint(0, 4)):
            place = dice.choice([len(text), dice.randint(0, len(text))])
            text = text[:place] + dice.choice(pieces) + text[place + dice.choice([0, 0, 1, 5]) :]
        try:
            found[text] = parse(text)
        except ValueError:
            continue
    assert len(found) > COUNT / 100
    return found


@pytest.mark.parametrize(
    ("parse", "texts"),
    [(parse_url, HONEST_URLS), (parse_address, HONEST_ADDRESSES), (parse_command, HONEST_COMMANDS)],
)
def test_ordinary_values_are_accepted(parse, texts):
    assert all(map(parse, texts))


def as_a_server_reads(scheme, host, port, path):
    host = host.lower()
    if ":" in host:
        host = f"[{ipaddress.IPv6Address(host.strip('[]'))}]"
    path = unicodedata.normalize("NFC", unquote(path))
    path = posixpath.normpath("/" + path.lstrip("/")).removesuffix("/")
    return scheme, host, int(port) if port else PORTS.get(scheme), path


def urls():
    return accepted(parse_url, HONEST_URLS + URL_STARTS * 3, URL_PIECES)


@pytest.mark.sampled
def test_urllib_and_httpx_read_a_url_alike():
    for text, ours in urls().items():
        url = urlsplit(text)
        assert url.username is None, text
        assert as_a_server_reads(url.scheme, url.hostname, url.port, url.path) == ours, text
        url = httpx.URL(text)
        path = url.raw_path.decode().partition("?")[0]
        assert as_a_server_reads(url.scheme, url.raw_host.decode(), url.port, path) == ours, text


@pytest.mark.environment
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_a_browser_reads_a_url_alike():
    program = """
    const read = (text) => {
      try {
        const url = new URL(text);
        return [url.protocol.slice(0, -1), url.hostname, url.port, url.pathname];
      } catch { return null; }
    };
    console.log(JSON.stringify(JSON.parse(require("fs").readFileSync(0, "utf8")).map(read)));
    """
    found = urls()
    output = subprocess.check_output(["node", "-e", program], input=json.dumps([*found]).encode())
    for (text, ours), theirs in zip(found.items(), json.loads(output), strict=True):
        # It refuses a host that is not valid Punycode, and so fetches nothing.
        if theirs or "xn--" not in ours.host:
            assert theirs, text
            assert as_a_server_reads(*theirs) == ours, text


@pytest.mark.sampled
def test_an_address_is_one_recipient_to_the_email_package():
    for text, ours in accepted(parse_address, HONEST_ADDRESSES, ADDRESS_PIECES).items():
        message = email.message_from_string(f"To: {text}\n\n", policy=email.policy.default)
        (theirs,) = message["To"].addresses
        assert (message.keys(), message["To"].defects) == (["To"], ()), text
        assert (theirs.display_name, theirs.username, theirs.domain.lower()) == ("", *ours), text
        assert email.utils.getaddresses([text]) == [("", text)]


def commands():
    starts = ["record " + each.partition(" ")[2] for each in HONEST_COMMANDS] + ["record a"] * 12
    return accepted(parse_command, starts, COMMAND_PIECES)


def agrees(ours, words):
    return tuple(words[: len(ours.words)] if ours.is_open else words) == ours.words


@pytest.mark.sampled
def test_shlex_reads_the_same_words():
    for text, ours in commands().items():
        assert agrees(ours, shlex.split(text)), text


@pytest.mark.environment
@pytest.mark.parametrize("shell", list(filter(None, map(shutil.which, ["bash", "dash", "zsh"]))))
def test_a_shell_runs_one_program_with_the_same_words(shell, tmp_path):
    """The only program is a function that prints its words, and the folder stays as it was."""
    found = {text: ours for text, ours in commands().items() if ours.words[0] == "record"}
    # A second run, in a substitution too, would show on descriptor 3.
    script = """exec 3>&1; record() { printf '%s\\0' record "$@" >&3; }\n"""
    script += "unsetopt nomatch badpattern 2>&-\n"  # zsh refuses a glob that matches nothing.
    script += "".join(f"eval {shlex.quote(text)}; printf '\\1'\n" for text in found)
    (tmp_path / "a").write_text("kept")
    run = subprocess.run(
        [shell],
        input=script.encode(),
        cwd=tmp_path,
        env={
            "PATH": str(tmp_path / "none"),
            "HOME": str(tmp_path),
            "A": "x y",
            "LC_ALL": "C.UTF-8",
        },
        capture_output=True,
        timeout=120,
        check=True,
    )
    assert run.stderr == b""
    for (text, ours), output in zip(found.items(), run.stdout.split(b"\1")[:-1], strict=True):
        words = output.decode().split("\0")[:-1]
        assert agrees(ours, words), text
        assert len(words) == len(shlex.split(text)) or ours.is_open, text
        assert words.count("record") == shlex.split(text).count("record"), text
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a", "kept")]
