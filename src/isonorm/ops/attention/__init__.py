"""`attention`."""
