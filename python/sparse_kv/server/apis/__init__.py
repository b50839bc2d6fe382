"""The APIs. Each translates a body into a prompt, and the engine's outputs into a reply."""
