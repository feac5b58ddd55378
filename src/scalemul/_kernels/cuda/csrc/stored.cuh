// An operand as a QTensor holds it, for the passes that run before or after a product.
//
// Their loads are plain ones, which the wait's memory clobber keeps below it. Nothing here may be
// __restrict__: a read-only load is free to move.
#pragma once
#include "numbers.cuh"

namespace stored {

constexpr int WARPS = 8, THREADS = WARPS * 32;  // of every pass
constexpr int SPAN = 256;                       // values along K: eight for each lane of a warp

enum Packing { STANDARD, SWIZZLED, PREPARED };

// A pass is short, so the kernel after it may as well start, and prefetch, at once. Every thread
// waits, even one with nothing to do: the next kernel knows only that this one has ended.
DEVICE void begin_pass() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

template <int WIDTH, int MANTISSA_BITS, int BIAS>
struct Minifloat {
  static constexpr int BITS = WIDTH;
  static constexpr u32 SIGNS = 0x10001u << BITS - 1, MAGNITUDES = SIGNS - 0x10001u;

  // The codes at bits 0 and 16 as a pair of BF16, exactly. Other bits are ignored.
  static DEVICE u32 widen(u32 codes) {
    const u32 fields = (codes & SIGNS) << 16 - BITS | (codes & MAGNITUDES) << 7 - MANTISSA_BITS;
    return Bf16::multiply(fields, (254 - BIAS << 7) * 0x10001u);
  }

  // Codes 2 * nth and 2 * nth + 1 of some words.
  static DEVICE u32 pair(const u32* words, int nth) {
    if (BITS == 8) return widen(__byte_perm(words[nth / 2], 0, nth % 2 ? 0x0302 : 0x0100));
    return widen(__byte_perm(words[nth / 4], words[nth / 4] >> 4, 0x0400 + nth % 4 * 0x0101));
  }

  static DEVICE bool are_zeros(u32 word) { return !(word & (BITS == 8 ? 0x7F7F7F7F : 0x77777777)); }
};

using E4m3 = Minifloat<8, 3, 7>;
using E5m2 = Minifloat<8, 2, 15>;
using E2m1 = Minifloat<4, 1, 1>;

constexpr u32 NAN_PAIR = 0x7FC07FC0;

DEVICE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

struct MxScales {
  static constexpr int BLOCK = 32;
  // As a pair of BF16, but for byte 0, which gives zero.
  static DEVICE u32 pair(u32 byte) { return byte == 0xFF ? NAN_PAIR : (byte << 7) * 0x10001u; }
  static DEVICE double exact(u32 byte) { return byte ? low_of(pair(byte)) : 0x1p-127; }
};

struct NvScales {
  static constexpr int BLOCK = 16;
  static DEVICE u32 pair(u32 byte) {
    return (byte & 0x7F) == 0x7F ? NAN_PAIR : E4m3::widen(byte * 0x10001u);
  }
  static DEVICE double exact(u32 byte) { return low_of(pair(byte)); }
};

// As 4x4 bytes.
DEVICE Bytes16 transposed(const Bytes16& v) {
  const u32 low01 = __byte_perm(v.word[0], v.word[1], 0x5140);
  const u32 low23 = __byte_perm(v.word[2], v.word[3], 0x5140);
  const u32 high01 = __byte_perm(v.word[0], v.word[1], 0x7362);
  const u32 high23 = __byte_perm(v.word[2], v.word[3], 0x7362);
  return {{__byte_perm(low01, low23, 0x5410), __byte_perm(low01, low23, 0x7632),
           __byte_perm(high01, high23, 0x5410), __byte_perm(high01, high23, 0x7632)}};
}

// Turns the word right, and keeps those bits.
template <int TURN, u32 MASK>
struct Move {
  static DEVICE u32 of(u32 word) { return __funnelshift_r(word, word, TURN) & MASK; }
};

// Undoes fragments.py for one row of a tile. The `Moves` bring 4-bit codes' bits back together.
template <class... Moves>
struct Fragments {
  static DEVICE Bytes16 in_order(Bytes16 v) {
    if constexpr (sizeof...(Moves) == 0) {
      return {{__byte_perm(v.word[0], v.word[1], 0x5410), __byte_perm(v.word[2], v.word[3], 0x5410),
               __byte_perm(v.word[0], v.word[1], 0x7632),
               __byte_perm(v.word[2], v.word[3], 0x7632)}};
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) v.word[i] = (Moves::of(v.word[i]) | ...);
      return transposed(v);
    }
  }
};

// Packed by stored.py. Strides count bytes, and blocks run along K.
template <class CodeType, class ScaleType, Packing PACKING, class Order = Fragments<>>
struct Matrix {
  using Codes = CodeType;
  using Scales = ScaleType;
  static constexpr int PER_BYTE = 8 / Codes::BITS, BLOCK = Scales::BLOCK;

  const u8 *codes, *scales;
  i64 scale_row_stride, scale_k_stride, row_stride, k_stride;
  int rows, k;

  DEVICE int width() const { return k / PER_BYTE; }

  DEVICE u32 scale(u32 row, u32 block) const {
    if (PACKING == SWIZZLED) {
      const u64 tile = u64{row / 128} * ceil_div(k, 4 * BLOCK) + block / 4;
      return scales[tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4];
    }
    if (PACKING == PREPARED) {
      constexpr int COUNT = 32 / BLOCK;
      const u64 tile = u64{row / 16} * (k / 32) + block / COUNT;
      return scales[((tile * 8 + row % 8) * COUNT + block % COUNT) * 2 + row % 16 / 8];
    }
    return scales[row * scale_row_stride + block * scale_k_stride];
  }

  // With any strides, and zero past either end. Not for a prepared matrix.
  DEVICE u32 byte(int row, int at) const {
    return row < rows && at < width() ? codes[row * row_stride + at * k_stride] : 0;
  }

  // The 16 bytes from a multiple of 16, in the standard order. Rows are contiguous and aligned.
  DEVICE Bytes16 line(u32 row, u32 at) const {
    if (PACKING != PREPARED) return *(const Bytes16*)(codes + row * row_stride + at);
    const u8* band = codes + (row & ~15) * row_stride;
    return Order::in_order(*(const Bytes16*)(band + (u64{at} + row % 16) * 16));
  }
};

}  // namespace stored
