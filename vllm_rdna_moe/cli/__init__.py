"""The `rdna-moe` command."""
