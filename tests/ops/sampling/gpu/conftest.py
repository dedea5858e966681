from support.interpreter import pool
from support.launches import launched

__all__ = ["launched", "pool"]
