"""Other libraries' signatures. Each module only maps arguments; docs/compat.md lists where results differ.

A function has the parameters, shapes and dtypes of its original. It raises `NotImplementedError` for an unsupported
argument, and `TypeError` or `ValueError` for an invalid one.
"""
