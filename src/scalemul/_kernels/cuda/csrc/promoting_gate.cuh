// The 8-bit kernel's epilogue for an expert's first product. A thread's first strip holds gates
// and its second the ups that go with them, and a quad has all of a token's.
#pragma once
#include "activation.cuh"
#include "promoting_scales.cuh"

DEVICE void activate(const Product& p, Sums& sums) {
#pragma unroll
  for (int i = 0; i < STRIP_ROWS / 2; i++)
    sums.value[0][i] = activated(p, sums.value[0][i], sums.value[STRIPS - 1][i]);
}

// x / divisor, correctly rounded, in four instructions: an estimate, corrected once by its
// remainder. Both are first moved so that the divisor is in [2, 4), where nothing underflows. The
// negations keep the sign of a zero.
struct Divider {
  float negated_power, divisor, negated_reciprocal;

  DEVICE Divider(float by) {
    const u32 bits = __float_as_uint(by);
    negated_power = __uint_as_float(bits & 0x7F800000 ^ 0xFF800000);
    divisor = __uint_as_float(bits & 0x007FFFFF | 0x40000000);
    negated_reciprocal = -__frcp_rn(divisor);
  }

  DEVICE float operator()(float x) const {
    const float negated = __fmul_rn(x, negated_power);
    const float estimate = __fmul_rn(negated, negated_reciprocal);
    return fmaf(fmaf(estimate, divisor, negated), negated_reciprocal, estimate);
  }
};

// Each encodes two quotients that are in range. config.cuh names one as Encoder.
struct ToE4m3 {
  static constexpr float LARGEST = 448;
  static DEVICE u16 pair(float low, float high) {
    u16 codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }
};

struct ToInt8 {
  static constexpr float LARGEST = 127;
  static DEVICE u16 pair(float low, float high) {
    constexpr float ROUNDER = 0x1.8p23f;  // its last bit is worth 1
    return permute_bytes(__float_as_uint(low + ROUNDER), 0x40, __float_as_uint(high + ROUNDER));
  }
};

// Quantizes each token's 128 values as `quantize` would, once they are rounded to Output. The codes
// go to the staging, and the scales straight out. `p` is the tile's part of the product.
template <class Output, class Encoder>
DEVICE void stage_codes(const Product& p, const Consumer& self, Sums& sums, Tile tile) {
#pragma unroll
  for (int later = 0; later < 2; later++) {
    const int token = first_token(self, 0) + self.lane / 4 + later * 8;
    float2 values[STRIP_ROWS / 8];
    float peak = 0;
#pragma unroll
    for (int i = 0; i < STRIP_ROWS / 8; i++) {
      const float* v = sums.value[0] + i * 4 + later * 2;
      values[i] = Output::unpack(Output::pack(v[0], v[1]));
      peak = larger_or_nan(peak, larger_or_nan(fabsf(values[i].x), fabsf(values[i].y)));
    }
#pragma unroll
    for (int i = 1; i < 4; i *= 2) peak = larger_or_nan(peak, __shfl_xor_sync(~0u, peak, i));
    const float scale = fmaxf(__fdiv_rn(peak, Encoder::LARGEST), 0x1p-126f);
    if (self.lane % 4 == 0 && token < p.m)  // peak * 0 is NaN unless it is finite
      p.stack.y_scales[tile.row / ROWS * p.stack.y_scales_stride + tile.token + token] =
          scale + peak * 0;
    const Divider divide(scale);
    const u32 own = self.ring.staging + token * 128 + token % 8 * 16 + self.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < STRIP_ROWS / 8; i++)
      store_shared2((own ^ i / 2 * 16) + i % 2 * 8,
                    Encoder::pair(divide(values[i].x), divide(values[i].y)));
  }
  tma::publish_shared();
}
