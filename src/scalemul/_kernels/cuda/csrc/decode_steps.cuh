// The decode kernel's steps. Each multiplies a lane's 16 adjacent codes of two weight rows by the
// activations that match, and adds to `part`. Unless `keep`, the codes count as zero.
//
// config.cuh names one as Step.
#pragma once
#include "numbers.cuh"

template <class Codes>
DEVICE void widen_rows(u32 (&a)[4], const Bytes16 (&w)[2], int word, bool keep) {
#pragma unroll
  for (int j = 0; j < 4; j++)
    a[j] = Codes::widen(w[j % 2].word[word], Codes::selectors(j / 2 * 2), keep);
}

// For 16-bit activations.
template <class Float, class Codes>
struct WidenWeights {
  using Part = float;

  static DEVICE void add(Part (&part)[4], const Bytes16 (&w)[2], const Bytes16 (&x)[2], bool keep) {
#pragma unroll
    for (int word = 0; word < 4; word++) {
      u32 a[4];
      widen_rows<Codes>(a, w, word, keep);
      const u32* b = x[word / 2].word + word % 2 * 2;
      Float::mma(part, a, b[0], b[1]);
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
      widen_rows<Codes>(a, w, word, keep);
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
