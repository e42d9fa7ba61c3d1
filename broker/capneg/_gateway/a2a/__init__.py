"""The gateways for A2A 0.3 and 1.0 over JSON-RPC: `serve` enforces, and `connect` asks."""
