"""Follow a page of the manual from top to bottom, in an empty folder, as its reader would.

| A fenced block | Is |
|---|---|
| After text that ends in "as `NAME`:" | Saved as that file |
| `sh` | Run. Each command must succeed. One that ends in `&` runs until the page ends. |
| `console` | Run. The lines after each `$ ` must be in its output, where `…` stands for any text. |
| `python` | Run as a program. The comment after each `print` must be in its output. |
| `text` | A picture or a format, and no example |
| After `<!-- run by tests/FILE -->` | Left to that test |

Any other block fails its page. All commands share one shell, and ports are changed to free ones.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
from functools import cache
from typing import NamedTuple

from capneg_ops.stack.network import free_ports
from tests.support.processes import CAPNEG, ROOT, environment
from tests.support.waiting import PATIENCE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"([^\n]*)\n\n?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_PORT = re.compile(r"(127\.0\.0\.1:|localhost:|--port |port=)(\d{4})\b")


class Block(NamedTuple):
    lead: str
    """The line of text before it."""
    language: str
    text: str

    @property
    def file(self):
        return (found := re.search(r"\bas `([^`]+)`:$", self.lead)) and found[1]

    @property
    def test(self):
        return (found := re.fullmatch(r"<!-- run by (tests/\S+) -->", self.lead)) and found[1]

    @property
    def is_followed(self):
        return not self.test and bool(self.file or self.language in ("sh", "console", "python"))


def blocks_of(page):
    return [Block(*found) for found in _BLOCK.findall((ROOT / page).read_text())]


def example(page, containing):
    """The text of the page's one block that has this in it."""
    (text,) = (block.text for block in blocks_of(page) if containing in block.text)
    return text


def follow(page, folder):
    """The reader's folder is `folder`/work, and is left as the page leaves it."""
    work, logs = folder / "work", folder / "logs"
    shutil.copytree(ROOT / "examples", work / "examples", ignore=shutil.ignore_patterns("node_*"))
    logs.mkdir()
    port_for = cache(lambda _: free_ports(1)[0])
    script = ["set -eo pipefail", "trap 'kill $(jobs -p) 2> /dev/null || :; wait' EXIT"]
    expected = {}
    for block in blocks_of(page):
        text = _PORT.sub(lambda found: f"{found[1]}{port_for(found[2])}", block.text)
        for command, shown in _steps(block._replace(text=text)) if block.is_followed else ():
            log = logs / str(len(script))
            expected[log] = command, shown
            script.append(_logged(command, log, may_fail=block.language == "console" and shown))
    path = f"{CAPNEG.parent}{os.pathsep}{os.environ['PATH']}"
    status = _run("\n".join(script), work, {"PATH": path, "HOME": str(folder)})
    said = {log: log.read_text() for log in expected if log.exists()}
    story = "".join(f"$ {expected[log][0]}\n{text}" for log, text in said.items())
    assert status == 0, story[-6000:]
    for log, (command, shown) in expected.items():
        pattern = ".*?".join(re.escape(" ".join(part.split())) for part in shown)
        assert re.search(pattern, " ".join(said[log].split())), f"$ {command}\n{said[log]}"


def _steps(block):
    """Each shell command, with the pieces of text that it must print."""
    if name := block.file:
        yield f"mkdir -p $(dirname {name}); printf %s {shlex.quote(block.text)} > {name}", []
    elif block.language == "python":
        shown = re.findall(r"^ *print\(.*\)  # (.*)", block.text, re.MULTILINE)
        yield f"printf %s {shlex.quote(block.text)} > main.py; python main.py", _pieces(shown)
    elif block.language == "console":
        for step in re.split(r"^\$ ", block.text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            yield command, _pieces(shown)
    else:
        yield from ((line, []) for line in block.text.replace("\\\n", "").splitlines() if line)


def _pieces(lines):
    return [piece for line in lines for piece in line.split("…") if piece.strip()]


def _logged(command, log, may_fail):
    if not (found := re.fullmatch(r"(.*[^&])&\s*(#.*)?", command)):
        return f"{{ {command}\n}} > {log} 2>&1" + (" || true" if may_fail else "")
    # A server is ready once it listens on its port, or else once it has said something.
    port = re.search(r"(--port |--listen \S*:)(\d+)", command)
    ready = f"(: < /dev/tcp/127.0.0.1/{port[2]}) 2> /dev/null" if port else f"[ -s {log} ]"
    if stack := re.search(r"capneg up .*--dir (\S+)", command):
        ready = f"[ -s {stack[1]}/stack.json ]"
    return f"{found[1]} > {log} 2>&1 &\nuntil {ready}; do kill -0 $!; sleep 0.05; done"


def _run(script, folder, variables):
    shell = subprocess.Popen(
        ["bash", "-c", script],
        cwd=folder,
        env=environment(variables | {"PYTHONUNBUFFERED": "1"}),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return shell.wait(12 * PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(shell.pid, signal.SIGTERM)
        return shell.wait(PATIENCE)
