"""What MCP servers say of themselves, as descriptors."""
