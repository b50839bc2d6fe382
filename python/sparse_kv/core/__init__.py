"""The native cache, its options and its thread pool."""
