// The decode kernel's steps. Each multiplies a lane's 16 adjacent bytes of two weight rows by the
// activations that match, and adds to `part`. Unless `keep`, the codes count as zero.
//
// config.cuh names one as Step.
#pragma once
#include "byte_scales.cuh"

// The `nth` four codes of each row.
template <class Codes, bool IS_PREPARED, class Keep>
DEVICE void widen_rows(u32 (&a)[4], const Bytes16 (&w)[2], int nth, const Keep& keep) {
  constexpr int PAIRS = 2 * Codes::PER_BYTE;  // in a word
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const int pair = nth * 2 + j / 2;
    const int word = IS_PREPARED ? pair % 4 : pair / PAIRS;
    const int inside = IS_PREPARED ? pair / 4 : pair % PAIRS;
    a[j] = Codes::widen(w[j % 2].word[word], Codes::selectors(inside * 2),
                        factor_for(keep, pair * 2, j % 2));
  }
}

// For 16-bit activations. With byte scales, `keep` is their RowFactors.
template <class Codes, bool IS_PREPARED>
struct WidenWeights {
  using Part = float;

  template <class Keep>
  static DEVICE void add(Part (&part)[4], const Bytes16 (&w)[2],
                         const Bytes16 (&x)[2 * Codes::PER_BYTE], const Keep& keep) {
#pragma unroll
    for (int nth = 0; nth < 4 * Codes::PER_BYTE; nth++) {
      u32 a[4];
      widen_rows<Codes, IS_PREPARED>(a, w, nth, keep);
      const u32* b = x[nth / 2].word + nth % 2 * 2;
      Codes::Float::mma(part, a, b[0], b[1]);
    }
  }
};

// For a pair of 8-bit types that the card cannot multiply. FP16 holds all of them.
template <class XCodes, class Codes>
struct WidenBoth {
  using Part = float;

  static DEVICE void add(Part (&part)[4], const Bytes16 (&w)[2], const Bytes16 (&x)[1], bool keep) {
#pragma unroll
    for (int word = 0; word < 4; word++) {
      u32 a[4];
      widen_rows<Codes, false>(a, w, word, keep);
      const u32 b = x[0].word[word];
      Fp16::mma(part, a, XCodes::widen(b, XCodes::selectors(0)),
                XCodes::widen(b, XCodes::selectors(2)));
    }
  }
};

// For a pair that it can. `Mma` is that instruction.
template <class Mma>
struct AsStored {
  using Part = typename Mma::Part;

  static DEVICE void add(Part (&part)[4], const Bytes16 (&w)[2], const Bytes16 (&x)[1], bool keep) {
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      u32 a[4];
#pragma unroll
      for (int j = 0; j < 4; j++) a[j] = keep ? w[j % 2].word[word + j / 2] : 0;
      Mma::add(part, a, x[0].word[word], x[0].word[word + 1]);
    }
  }
};

#define EIGHT_BIT_MMA(Name, Sum, ptx, sum_register)                                         \
  struct Name {                                                                             \
    using Part = Sum;                                                                       \
    static DEVICE void add(Sum (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                \
      asm("mma.sync.aligned.m16n8k32.row.col." ptx                                          \
          " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                          \
          : sum_register(c[0]), sum_register(c[1]), sum_register(c[2]), sum_register(c[3])  \
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                  \
    }                                                                                       \
  }
