import json
import os
import subprocess
import sys

from capneg.manifest import advertise, bind, create_manifest, issue_query

KEY = "shared-secret"
TOOLS = ["read_file", "write_file", "glob", "grep", "bash:git"]


def git(folder, *arguments):
    clean = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", folder, *arguments]
    return subprocess.run(command, env=clean, check=True, capture_output=True, text=True).stdout


def budgets(*flags):
    """What `capneg budgets` says is left of each."""
    command = [sys.executable, "-m", "capneg_ops", "budgets", "--json", *flags]
    listed = subprocess.run(command, check=True, capture_output=True).stdout
    return [float(each["left"]) for each in json.loads(listed)]


def event(cwd, tool, arguments, /, **members):
    return {
        "session_id": "5e55",
        "hook_event_name": "PreToolUse",
        "cwd": str(cwd),
        "tool_name": tool,
        "tool_input": {} if arguments is None else arguments,
    } | members


def binding(path, tools=TOOLS, *, read=(), write=(), forbid=(), agent="coder", **options):
    """Writes one, and returns the hook's flags for it."""
    scope = {"read": [*read], "write": [*write], "forbid": [*forbid]}
    options = {"secret_key": KEY} | options
    manifest = create_manifest(agent, tools, scope=scope, skills=["review"], secret_key=KEY)
    negotiation = advertise(issue_query("planner", agent), manifest)
    bind(negotiation, agreed_scope_read=[*read], agreed_scope_write=[*write], **options)
    path.write_text(json.dumps(negotiation.to_dict()))
    return ["--binding", path]


def narrow(project, tools=TOOLS):
    """Read on the project, write on its `src`, and a forbid on its `secrets`."""
    scope = {"read": [f"{project}/**"], "write": [f"{project}/src/**"]}
    return binding(project.parent / "narrow.json", tools, **scope, forbid=[f"{project}/secrets"])


def wide(project, tools=TOOLS, **options):
    everything = [f"{project}/**"]
    return binding(
        project.parent / "wide.json", tools, read=everything, write=everything, **options
    )
