"""The tile that one program quantizes. Rows and columns are as they lie in memory."""

from typing import NamedTuple

from scalemul._formats.blocks import WHOLE

LONGEST_ROW = 32768  # that one program holds in its registers
LARGEST_TILE = 128 * 128
PEAK_PROGRAMS = 1024  # enough to keep the memory of any card busy

Block = tuple[int, int]


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int
    patch: Block | None = None  # the neighbouring values that a thread holds


SQUARES = Tile(128, 64, 128, (8, 8))  # the quickest way to the peaks of columns


def choose(size: Block, block: Block, transposes: bool) -> Tile:
    """A tile that holds whole blocks if it can. With `transposes`, some codes run down its columns.

    The row count changes it only at powers of two, which `warmup` relies on to serve every M.
    """
    rows, columns = size
    if block == (1, WHOLE) and columns <= LONGEST_ROW and not transposes:
        width = max(1 << (columns - 1).bit_length(), 16)
        return Tile(max(2048 // width, 1), width, min(max(width // 32, 128), 1024))

    if transposes or block == (WHOLE, 1):  # each thread works out the scales of all its columns
        height = 128
    elif rows <= 256:  # more programs, for latency
        height = 16
    else:
        height = 64 if block[0] == WHOLE else 32
    tall, wide = (1 if side == WHOLE else side for side in block)
    # Groups that run down the tile take many registers, so it is narrow, and more programs fit.
    width = max(64 if wide == 1 and tall > 1 else 128, wide)
    height = 16 if rows <= 16 else max(height, tall)
    while height * width > LARGEST_TILE:
        if height > tall or (width <= wide and height >= width):
            height //= 2
        else:
            width //= 2
    return Tile(height, width, 256 if height * width > (8192 if width == 64 else 4096) else 128)


def choose_microscaled(size: Block, transposes: bool, results: int) -> Tile:
    """No block leaves its warp."""
    if results > 1:  # which take twice the registers
        return Tile(64, 64, 128, (4, 8))
    if transposes:
        return SQUARES
    return Tile(8 if size[0] <= 256 else 32, 256, 128, (1, 16))


def halves(tile: Tile, blocks: list[Block]) -> list[Tile] | None:
    """For groups in both orientations, the half of `tile` with which a program makes each.

    One program that made both would take an SM's registers, and leave the memory idle meanwhile.
    """
    if tile[:2] != (128, 128) or [block.count(1) for block in blocks] != [1, 1]:
        return None
    return [Tile(64, 128, 128) if rows == 1 else SQUARES for rows, _ in blocks]


def for_one_divisor(tile: Tile) -> Tile:
    """For codes that run down it. A thread that holds a square transposes in fewer steps."""
    return tile._replace(patch=(8, 8)) if tile[:2] == (128, 128) else tile


def most_parts(block: Block) -> int:
    """How many programs may share the search for one block's peak. Each tile reads them all."""
    if block == (WHOLE, WHOLE):
        return 512
    return 16 if WHOLE in block else 1
