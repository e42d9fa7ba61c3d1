"""The MCP gateways. `wrap` and `serve` enforce through one `Session`; `connect` only relays."""
