"""Specifications, inputs and assertions that the tests share."""
