"""The MCP fronts. `wrap` and `serve` enforce through one `Session`; `connect` only relays."""
