"""Tools for the author of a policy: `policy check`, `policy suggest` and `policy test`."""
