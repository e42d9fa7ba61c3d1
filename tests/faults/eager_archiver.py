"""The `capneg` command, with an archiver that leaves only so many bytes in a stream.

A cap on the stream would do that too, but would also stop all granting whenever a fault holds up
the archiver for a few seconds.
"""

import sys
from unittest import mock

from capneg_ops.archive import archiver
from capneg_ops.cli import main

if __name__ == "__main__":
    with mock.patch.object(archiver, "_MOST_IN_A_STREAM", int(sys.argv[1])):
        sys.exit(main(sys.argv[2:]))
