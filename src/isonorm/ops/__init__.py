"""The operations, one package each. They never import each other."""
