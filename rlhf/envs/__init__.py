"""What the policy acts on. Tools, classes, MCP servers and other libraries' games all become an `Environment`."""
