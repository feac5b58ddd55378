"""Makes a preshuffled weight with no help from the library's own shuffle."""

from scalemul._tiled_qtensor import TiledQTensor


def preshuffled(w):
    n, k = w.shape
    tiles = w.data.reshape(n // 16, 16, k // 16, 16).transpose(1, 2).contiguous()
    return TiledQTensor(tiles, w.scale, w.format, w._offset)
