"""Putting isonorm into existing models."""
