"""The MCP client: its transports, its requests, and the probe that describes a server."""
