"""Other libraries' entry points, so that a caller changes only the import."""

from scalemul.compat import aiter

__all__ = ["aiter"]
