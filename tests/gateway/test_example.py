"""The example that goes from an A2A task to an MCP tool call, and what the docs show of MCP."""

import sys

import pytest

from capneg._gateway import read_request
from capneg._paths.maps import read_path_map
from capneg.manifest import scope_forbids
from tests.gateway.fronts import parsed
from tests.support.manual import example
from tests.support.processes import ROOT, cli

STORY = """\
The planner gets a grant for a review, and sends two tasks.
  the source: print('hello')
  a secret: capneg denied this call: the grant does not cover read '/project/key': \
it is outside '/**/project/src/**'
The reviewer holds only the skill's tools, and the planner holds none.
  the reviewer reads: print('hello')
  the reviewer deletes: capneg denied this call: the grant does not cover tool 'delete_file'
  the planner reads: capneg: the grant is for another provider
The planner revokes its grant, and the tool grant dies with it.
  the reviewer reads: capneg: the grant is revoked: the grant that it was exchanged for is revoked
"""


@pytest.mark.environment
def test_revoking_the_callers_grant_denies_the_tool_call():
    assert cli(ROOT / "examples/a2a_to_mcp/story.py", program=sys.executable).stdout == STORY


def test_a_forbid_can_spare_the_example_of_an_env_file(tmp_path):
    (tmp_path / "request.yaml").write_text(
        'want: {scope: {read: ["/project/**"]}}\n'
        'forbid: ["/project/secrets/**", "/**/.env", "/**/.env.[a-df-z]*"]'
    )
    forbid = read_request(tmp_path / "request.yaml", "me").forbid
    for name in ("secrets/key", ".env", "src/.env.local"):
        assert scope_forbids(forbid, f"/project/{name}")
    assert not scope_forbids(forbid, "/project/.env.example")


def test_the_flags_of_a_wrapped_command_are_its_own():
    command = ["npx", "-y", "@modelcontextprotocol/server-filesystem", "/project"]
    assert parsed("wrap", "--request", "/project/request.yaml", "--", *command).command == command


def test_the_map_in_the_docs_is_valid(tmp_path):
    (tmp_path / "map.yaml").write_text(example("docs/mcp.md", "prompts:"))
    assert read_path_map(tmp_path / "map.yaml").tools["pack"]["names"].is_list
