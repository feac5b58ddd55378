// Copies codes that are contiguous down the rows into rows of `width` bytes, padded with zeros.
//
// config.cuh gives the Operand and IS_ALIGNED.
#include "turned_tile.cuh"
#include "config.cuh"

struct Copy {
  u8* codes;
  i64 width;
};

extern "C" __global__ void __launch_bounds__(stored::THREADS, IS_ALIGNED ? 4 : 1)
    KERNEL_NAME(const __grid_constant__ Operand from, const __grid_constant__ Copy to) {
  using Tile = stored::TurnedTile<Operand, IS_ALIGNED>;
  __shared__ Tile tile;
  stored::begin_pass();
  tile.load(from);
  const int top = Tile::first_row(from), left = Tile::span(from) * Tile::WORDS * 4;
#pragma unroll 4
  for (int i = threadIdx.x; i < Tile::ROWS * Tile::WORDS; i += stored::THREADS) {
    const int row = i / Tile::WORDS, word = i % Tile::WORDS, at = left + word * 4;
    if (top + row < from.rows && at < to.width)
      *(u32*)(to.codes + (top + row) * to.width + at) = tile.at(row, word);
  }
}
