// Turns codes that lie contiguous down the rows into words along K, through shared memory.
#pragma once
#include "stored.cuh"

namespace stored {

// A block's ROWS x SPAN codes. IS_ALIGNED says that any four rows from a multiple of 4 are a word.
template <class Operand, bool IS_ALIGNED>
struct TurnedTile {
  static constexpr int ROWS = 128, WORDS = SPAN / Operand::PER_BYTE / 4;

  u32 words[ROWS][WORDS];

  static DEVICE int first_row(const Operand& from) { return blockIdx.x / spans(from) * ROWS; }
  static DEVICE int span(const Operand& from) { return blockIdx.x % spans(from); }
  static DEVICE u32 spans(const Operand& from) { return ceil_div(from.k, SPAN); }

  // Lanes write rows 4 apart, so those go to different banks.
  DEVICE u32& at(int row, int word) { return words[row][word ^ row / 4]; }

  static DEVICE u32 four_rows(const Operand& from, int row, int at) {
    const bool is_inside = row < from.rows && at < from.width();
    if (IS_ALIGNED) return is_inside ? *(const u32*)(from.codes + at * from.k_stride + row) : 0;
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) word |= from.byte(row + i, at) << 8 * i;
    return word;
  }

  // Codes past either end become zeros.
  DEVICE void load(const Operand& from) {
    const int warp = threadIdx.x / 32, row = lane_index() * 4;
    const int top = first_row(from), left = span(from) * WORDS * 4;
    Bytes16 squares[WORDS / WARPS];
#pragma unroll
    for (int i = 0; i < WORDS / WARPS; i++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        squares[i].word[j] = four_rows(from, top + row, left + (i * WARPS + warp) * 4 + j);
#pragma unroll
    for (int i = 0; i < WORDS / WARPS; i++) {
      const Bytes16 turned = transposed(squares[i]);
#pragma unroll
      for (int j = 0; j < 4; j++) at(row + j, i * WARPS + warp) = turned.word[j];
    }
    __syncthreads();
  }
};

}  // namespace stored
