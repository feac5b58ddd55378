"""What selection knows of a device. It comes from a table or a query, never from a timing."""

from scalemul._targets.detect import TargetLike, as_target
from scalemul._targets.target import Target

__all__ = ["Target", "TargetLike", "as_target"]
