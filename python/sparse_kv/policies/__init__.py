"""Policies: what is attended, decided by a built-in rule or by a user's class."""
