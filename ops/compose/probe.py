"""The health check of our image, which has no wget: probe.py HOST:PORT PATH."""

import sys
from http.client import HTTPConnection

if __name__ == "__main__":
    address, path = sys.argv[1:]
    try:
        connection = HTTPConnection(address, timeout=4)
        connection.request("GET", path)
        response = connection.getresponse()
        print(response.status, response.read(512).decode(errors="replace"))
    except OSError as error:
        sys.exit(f"no answer from {address}: {error}")
    sys.exit(response.status != 200)
