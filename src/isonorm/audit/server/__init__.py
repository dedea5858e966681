"""Determinism checks for an OpenAI-compatible server, through `/v1/completions`."""
