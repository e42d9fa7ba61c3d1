"""The example that goes from an A2A task to an MCP tool call, and what the docs show of MCP."""

import json
import sys

import pytest

from capneg._gateway import read_request
from capneg._paths.maps import read_path_map
from capneg.manifest import scope_forbids
from tests.gateway.fronts import parsed
from tests.support.processes import ROOT, cli
from tests.test_docs import blocks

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


def test_the_configuration_the_request_and_the_map_in_the_docs_are_valid(tmp_path):
    (configuration,) = blocks("docs/protect.md", "json")
    arguments = parsed(*json.loads(configuration)["mcpServers"]["files"]["args"][1:])
    assert arguments.command[:2] == ["npx", "-y"]
    request, path_map = blocks("docs/mcp.md", "yaml")
    (tmp_path / "request.yaml").write_text(request)
    (tmp_path / "map.yaml").write_text(path_map)
    forbid = read_request(tmp_path / "request.yaml", "me").forbid
    for name in ("secrets/key", ".env", "src/.env.local"):
        assert scope_forbids(forbid, f"/project/{name}")
    assert not scope_forbids(forbid, "/project/.env.example")
    assert read_path_map(tmp_path / "map.yaml").tools["pack"]["names"].is_list
