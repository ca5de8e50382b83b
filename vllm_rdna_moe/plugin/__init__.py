"""Everything that imports vLLM. Nothing here is public."""
