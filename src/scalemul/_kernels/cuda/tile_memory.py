"""The size of tile_ring.cuh's layout."""

from typing import NamedTuple

from scalemul._targets import Target

MAX_STAGES = 16
RESERVED_SHARED_BYTES = 1024  # what the driver keeps of each block's shared memory
BARRIER_BYTES = 8
RING_ALIGNMENT = 1024  # where TMA's swizzle starts again


class Memory(NamedTuple):
    """The bytes of each part of a block's shared memory."""

    operands: int  # in each stage
    scales: int  # in each stage
    staging: int  # only for a streamed output
    factors: int = 0
    queue: int = 0  # only in a grouped product

    def constants(self) -> dict[str, int]:
        return {
            "MAX_STAGES": MAX_STAGES,
            "SCALE_BYTES": self.scales,
            "STAGING_BYTES": self.staging,
            "FACTOR_BYTES": self.factors,
        }

    def total(self, stages: int, streamed: bool) -> int:
        stage = self.operands + self.scales + 2 * BARRIER_BYTES
        return (
            stages * stage + self.staging * streamed + self.factors + 4 * BARRIER_BYTES + self.queue
        )

    def stages(self, target: Target, resident: int, streamed: bool, teams: int = 1) -> int:
        """The deepest ring with which `resident` blocks fit on an SM."""
        room = (target.shared_memory + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES
        room = room // teams // RING_ALIGNMENT * RING_ALIGNMENT
        fixed = self.total(0, streamed)
        return min(MAX_STAGES, (room - fixed) // (self.total(1, streamed) - fixed))
