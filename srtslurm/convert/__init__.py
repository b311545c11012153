"""From one format to another: schema 1 to schema 2, vLLM's recipes to ours, and our models to JSON Schema."""
