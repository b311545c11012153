"""The `agentx` benchmark on a compute node: running its official client, and reading what that leaves."""
