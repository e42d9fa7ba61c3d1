import functools
from unittest import mock

import pytest

from capneg_ops.arguments import build_parser


@pytest.fixture(scope="module", autouse=True)
def one_parser():
    """These tests run many commands, most of which cost less than building the parser does."""
    with mock.patch("capneg_ops.cli.build_parser", functools.cache(build_parser)):
        yield
