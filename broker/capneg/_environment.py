"""The environment of the processes that capneg starts."""

import os


def child_environment() -> dict[str, str]:
    """Without our own variables, which hold keys and credentials."""
    return {name: value for name, value in os.environ.items() if not name.startswith("CAPNEG_")}
