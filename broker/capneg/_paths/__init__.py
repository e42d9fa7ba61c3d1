"""Hold the paths of a call to a scope, on this disk. The gateways and the hook share it."""
