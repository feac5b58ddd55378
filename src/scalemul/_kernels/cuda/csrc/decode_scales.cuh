// Two ways for the decode kernel to apply scales. config.cuh names one as Scaling.
//
// load() fetches a slice's. accumulate() multiplies the slice by the Step and adds it to the sums;
// it calls take(x) as late as it can, to spare registers. last_factors() are for the finished sums.
#pragma once
#include "byte_scale_reader.cuh"
#include "decode_shape.cuh"

template <class Keep>
DEVICE void multiply(Parts& parts, const Bytes16 (&w)[2], const Bytes16 (&x)[TOKEN_TILES][X_LOADS],
                     const Keep& keep) {
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++) Step::add(parts[t], w, x[t], keep);
}

// Multiplies the exact codes, then scales in FP32. ROW_SCALES is 1 if 16 rows share a scale, and 2
// if each of a lane's two rows has its own.
template <int ROW_SCALES>
struct FloatScales {
  static constexpr bool X_IS_SCALED = X_BYTES == 1;

  struct Held {
    float w[ROW_TILES][ROW_SCALES], x[TOKEN_TILES][2];
  };

  const Product& p;
  const WeightPlace place;
  const float *w[ROW_TILES][ROW_SCALES], *x[TOKEN_TILES][2];

  DEVICE FloatScales(const Product& p, WeightPlace place, int row) : p(p), place(place) {
    const int quad = ROW_SCALES == 2 ? lane_index() / 4 : 0;
#pragma unroll
    for (int i = 0; i < ROW_TILES * ROW_SCALES; i++) {
      const int r = i / ROW_SCALES, h = i % ROW_SCALES;
      w[r][h] = kept(p.w_scales.of(row + r * 16 + h * 8 + quad));
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES * 2; t++)
      x[t / 2][t % 2] = p.x_scales.of(p.source_of(t / 2 * 8 + lane_index() % 4 * 2 + t % 2));
  }

  static DEVICE void prefetch(const Product& p, int row) {
    constexpr int SCALED_ROWS = ROW_SCALES == 2 ? ROWS : 1;
    const int sectors = p.w_scales.k_stride ? min(ceil_div(p.k_blocks(), 8), 16) : 1;
#pragma unroll 1
    for (int i = lane_index(); i < sectors * SCALED_ROWS; i += 32)
      prefetch_line(p.w_scales.of(row + i % SCALED_ROWS, i / SCALED_ROWS * 8));
  }

  DEVICE float2 last_factors() const { return make_float2(1, 1); }

  DEVICE void load(Held& into, int slice) const {
    const u32 block = (u32)slice / (SCALE_BLOCK / SLICE_K);
#pragma unroll
    for (int i = 0; i < ROW_TILES * ROW_SCALES; i++) {
      const int r = i / ROW_SCALES, h = i % ROW_SCALES;
      into.w[r][h] = load_float(w[r][h] + block * p.w_scales.k_stride);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES * 2 * X_IS_SCALED; t++)
      into.x[t / 2][t % 2] = load_float(x[t / 2][t % 2] + block * p.x_scales.k_stride);
  }

  template <class Take>
  DEVICE void accumulate(Sums& sums, const Held& from, const Weights& w, Take take,
                         int slice) const {
    Activations x;
    take(x);
    Parts parts[ROW_TILES] = {};
#pragma unroll
    for (int i = 0; i < PIECES; i++)
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++)
        multiply(parts[r], w[i][r], x[i], place.is_inside(slice, i));
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 4; i++) {
        float scale = from.w[r][i / 2 % ROW_SCALES];
        if (X_IS_SCALED) scale *= from.x[i / 4][i % 2];
        sums[r][i / 4][i % 4] += parts[r][i / 4][i % 4] * scale;
      }
  }
};

// Scales the codes as it widens them. A lane's lie within 32 of K, so it needs no other's scales.
template <class Scale>
struct ByteScales {
  using Source = ByteScaleReader<Scale>;
  using Bytes = u32[PIECES][ROW_TILES];

  struct Held {
    typename Source::Pending bytes[PIECES][ROW_TILES];
  };

  const Product& p;
  const WeightPlace place;
  Source sources[ROW_TILES];

  DEVICE ByteScales(const Product& p, WeightPlace place, int row) : p(p), place(place) {
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++)
      sources[r].start(p.w_scales, row + r * 16 + lane_index() / 4);
  }

  static DEVICE void prefetch(const Product& p, int row) {
    Source::prefetch(p, row, ROWS, 0, min(p.prefetch_k, p.k / W_PER_BYTE) * W_PER_BYTE);
  }

  DEVICE float2 last_factors() const {
    return Scale::HAS_GLOBAL ? p.global_scale() : make_float2(1, 1);
  }

  DEVICE void load(Held& into, int slice) const {
#pragma unroll
    for (int i = 0; i < PIECES; i++)
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++)
        into.bytes[i][r] = sources[r].load(p.w_scales, place.clamped(slice, i) / (32 / LANE_K));
  }

  template <class Take>
  DEVICE void accumulate(Sums& sums, const Held& from, const Weights& w, Take take,
                         int slice) const {
    Activations x;
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < PIECES * ROW_TILES; i++)
      bytes[i / ROW_TILES][i % ROW_TILES] = from.bytes[i / ROW_TILES][i % ROW_TILES].joined();
    if constexpr (Scale::HAS_STRAYS)
      if (__builtin_expect(has_strays(bytes), false)) {
        forget_scales_of_zeros(bytes, w);
        if (has_strays(bytes)) return take(x), accumulate_by_blocks(sums, bytes, w, x, slice);
      }
    take(x);
    const float unit = Scale::unit(Scale::USUAL_OFFSET) * p.x_unit;
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++) {
      Parts parts = {};
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        auto factors = Scale::factors(bytes[i][r]);
#pragma unroll
        for (u32& each : factors.rows) each = place.is_inside(slice, i) ? each : 0;
        multiply(parts, w[i][r], x[i], factors);
      }
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 4; i++) sums[r][i / 4][i % 4] += parts[i / 4][i % 4] * unit;
    }
  }

  static DEVICE bool has_strays(const Bytes& bytes) {
    u32 strays = 0;
#pragma unroll
    for (int i = 0; i < PIECES * ROW_TILES; i++)
      strays |= Scale::strays(bytes[i / ROW_TILES][i % ROW_TILES]);
    return __any_sync(~0u, strays);
  }

  // Most strays are blocks of zeros, to which any scale but NaN gives the same.
  static DEVICE void forget_scales_of_zeros(Bytes& bytes, const Weights& w) {
#pragma unroll
    for (int n = 0; n < PIECES * ROW_TILES * 2; n++) {
      const int i = n / 2 / ROW_TILES, r = n / 2 % ROW_TILES, shift = n % 2 * 8;
      const u32* words = w[i][r][n % 2].word;
      u32 any = (words[0] | words[1] | words[2] | words[3]) & Scale::MAGNITUDES;
      if (LANE_K < 32) any |= __shfl_xor_sync(~0u, any, 1);
      if (!any && (bytes[i][r] >> shift & 255) != Scale::NAN_BYTE)
        bytes[i][r] = bytes[i][r] & ~(255 << shift) | Scale::USUAL_BYTE << shift;
    }
  }

  // A quad's blocks take turns, unscaled, and each sum is scaled in FP32.
  DEVICE void accumulate_by_blocks(Sums& sums, const Bytes& bytes, const Weights& w,
                                   const Activations& x, int slice) const {
    constexpr int LANES = 32 / LANE_K;  // that share a block
#pragma unroll
    for (int n = 0; n < PIECES * ROW_TILES; n++)
#pragma unroll 1
      for (int first = 0; first < 4; first += LANES) {
        const int i = n / ROW_TILES, r = n % ROW_TILES;
        const bool keep = (lane_index() & 4 - LANES) == first && place.is_inside(slice, i);
        const u32 both = __shfl_sync(~0u, bytes[i][r], first, 4);
        Bytes16 kept[2];
#pragma unroll
        for (int j = 0; j < 8; j++) kept[j / 4].word[j % 4] = keep ? w[i][r][j / 4].word[j % 4] : 0;
        Parts parts = {};
        multiply(parts, kept, x[i], RowFactors<1, 32>{Scale::UNSCALED});
#pragma unroll
        for (int j = 0; j < TOKEN_TILES * 4; j++)
          sums[r][j / 4][j % 4] += parts[j / 4][j % 4] * p.x_unit * Scale::value(both, j / 2 % 2);
      }
  }
};
