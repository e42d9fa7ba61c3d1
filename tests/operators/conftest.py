import pytest

from tests.support.stack import EVERYTHING, running_stack

POLICY = {
    "rules": [
        {"name": "open", "allow": EVERYTHING},
        {"name": "vetted", "match": {"provider": "vetted*"}, "approve_changes": ["*"]},
    ]
}


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    """Nothing else writes to it, so a test can tell that nothing has changed."""
    with running_stack(tmp_path_factory.mktemp("roles"), POLICY, "--no-archiver") as running:
        for role in ("viewer", "responder", "admin"):
            running.command("operator", "add", role, "--role", role)
        yield running
