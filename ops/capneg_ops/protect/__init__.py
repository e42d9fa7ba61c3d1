"""Put the servers of an MCP client's configuration behind `capneg mcp wrap`, and back."""
