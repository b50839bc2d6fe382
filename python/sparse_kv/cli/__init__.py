"""The sparse-kv command."""
