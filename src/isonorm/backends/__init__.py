"""The GPU and CPU infrastructure that all operations share."""
