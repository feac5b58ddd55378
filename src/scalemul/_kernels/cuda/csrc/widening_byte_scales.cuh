// MX and NVFP4 scales in the widening kernel. Lane t of a quad makes the factors for the t-th 32 of
// a stage's K, and the quad shares them.
//
// Each row's window of MX scales lies around its first two, whatever the tile. A stray block gives
// wgmma zeros, and its warp multiplies it apart, with mma.sync, into sums that are set aside.
#pragma once
#include "byte_scale_reader.cuh"
#include "widening_scales.cuh"

template <class Scale>
struct ByBytes {
  using Source = ByteScaleReader<Scale>;
  static constexpr int SPANS = STAGE_K / 32;
  static constexpr int BAND_BYTES = SPANS * Source::TILE_BYTES;  // of 16 rows, in a stage
  static constexpr int CHUNKS = ROWS / 16 * BAND_BYTES / 16;
  static constexpr int LOADERS = W_IS_PREPARED ? CHUNKS < 32 ? CHUNKS : 32 : 0;

  // Stored scales may lie anywhere, so each thread fetches its own, a stage ahead.
  static DEVICE void load(const Product& p, const Schedule& schedule, Ring ring) {
    const int first = schedule.first_block * SCALE_BLOCK, length = schedule.blocks * SCALE_BLOCK;
    const int early = min(p.prefetch_k, length / W_PER_BYTE) * W_PER_BYTE;
    if (!IS_GROUPED) Source::prefetch(p, schedule.first_tile.row, ROWS, first, first + early);
    prefetch_first_weights(p, schedule, ring);
    if (lane_index() >= LOADERS) return;
    p.wait_for_routing();
    schedule.for_each_tile(
        [&](Tile tile) { copy_tile(part_for(p, tile), schedule, ring, tile.row); });
    wait_for_copies();
  }

  // Past the end of K it repeats the last scales, over codes that are zero.
  static DEVICE void copy_tile(const Product& p, const Schedule& schedule, Ring& ring, int row) {
    constexpr int IN_BAND = BAND_BYTES / 16, COPIES = (CHUNKS + 31) / 32;
    const int lane = lane_index();
    const u32 last = p.k / 32 * Scale::PER_32 - Scale::PER_32 + lane % Scale::PER_32;
    u32 chunk = schedule.first_block * STAGES_PER_BLOCK * IN_BAND + lane % IN_BAND;
    const u8* bands[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      bands[i] = p.w_scales.band_of(row + (i * 32 + lane) / IN_BAND * 16);
#pragma unroll 1
    for (int left = schedule.blocks * STAGES_PER_BLOCK; left > 0; left--, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll
      for (int i = 0; i < COPIES; i++)
        if (i * 32 + LOADERS <= CHUNKS || i * 32 + lane < CHUNKS)
          copy_to_shared<4>(ring.scales() + (i * 32 + lane) * 16,
                            bands[i] + u64{min(chunk, last)} * 16);
      barrier::arrive_after_copies(ring.full());
      chunk += IN_BAND;
    }
  }

  const Product& p;
  const Consumer& self;
  Source source;
  typename Source::Pending next;
  u32 span;  // of `next`
  u32 offsets = 0;
  bool has_aside = false;

  DEVICE ByBytes(const Product& p, const Consumer& self, Tile tile) : p(p), self(self) {
    if (!W_IS_PREPARED) {
      source.start(p.w_scales, tile.row + own_row(self));
      span = self.schedule.first_block * (SCALE_BLOCK / 32) + self.lane % SPANS;
      fetch();
    }
    if constexpr (Scale::HAS_STRAYS) {
      if (W_IS_PREPARED) self.ring.wait_until_full();
      const u32 own = permute_bytes(own_bytes(), 0x4140);
      const u32 largest = __vmaxu2(__shfl_sync(~0u, own, 0, 4), __shfl_sync(~0u, own, 1, 4));
      offsets = Scale::offset_around(largest & 255) + Scale::offset_around(largest >> 16) * 0x10000;
    }
  }

  DEVICE void fetch() { next = source.load(p.w_scales, min(span, p.k / 32u - 1)); }

  DEVICE u32 own_bytes() const {
    if (!W_IS_PREPARED) return next.joined();
    const int own = (self.group * 4 + self.warp) * BAND_BYTES +
                    self.lane % SPANS * Source::TILE_BYTES + self.lane / 4 * Source::BYTES;
    return load_shared_bytes<Source::BYTES>(self.ring.scales() + own);
  }

  DEVICE u32 read(const Consumer&) {
    const u32 bytes = own_bytes();
    if (!W_IS_PREPARED) span += SPANS, fetch();
    return bytes;
  }

  template <int FOURS>
  DEVICE auto factors(const StageCodes& codes, u32 bytes, float4 (&aside)[FOURS]) {
    auto own = Scale::factors(bytes, offsets);
    if constexpr (Scale::HAS_STRAYS)
      if (__builtin_expect(__any_sync(~0u, Scale::strays(bytes, offsets)), false)) {
        own = Scale::factors_of_the_rest(bytes, offsets);
#pragma unroll
        for (int i = 0; i < SPANS; i++) set_aside(codes, i, __shfl_sync(~0u, bytes, i, 4), aside);
      }
    RowFactors<SPANS * Scale::PER_32, Scale::SIDE> all;
#pragma unroll
    for (int i = 0; i < SPANS * Scale::PER_32; i++)
      all.rows[i] = __shfl_sync(~0u, own.rows[i % Scale::PER_32], i / Scale::PER_32, 4);
    return all;
  }

  // The strays among the warp's `nth` blocks of this stage. Most are blocks of zeros.
  template <int FOURS>
  DEVICE void set_aside(const StageCodes& codes, int nth, u32 bytes, float4 (&aside)[FOURS]) {
    float scale[2];
    bool matters = false;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const bool is_stray = Scale::strays(bytes, offsets) >> row * 16 & 0x8000;
      scale[row] = is_stray ? Scale::value(bytes, row) : 0;
      const bool is_nan = scale[row] != scale[row];
      matters |= is_stray && (codes.bits_in(nth, row) & Scale::MAGNITUDES || is_nan);
    }
    if (!__any_sync(~0u, matters)) return;
    u32 weights[2][4];
    for (int i = 0; i < 2; i++)
      codes.widen(weights[i], nth * 2 + i, RowFactors<1, SCALE_BLOCK>{Scale::UNSCALED});
    const int token = self.lane % 8, chunk = nth % 2 * 4 + self.lane / 8;
    const u32 x = self.ring.x() + nth / 2 * SLAB_BYTES + token * 128 + (chunk ^ token) * 16;
#pragma unroll 1
    for (int i = 0; i < FOURS; i++) {
      u32 b[4];
      float v[4] = {};
      load_fragments(b, x + i * 8 * 128);
      Scale::Float::mma(v, weights[0], b[0], b[1]), Scale::Float::mma(v, weights[1], b[2], b[3]);
#pragma unroll
      for (float& each : v) each *= p.x_unit;
      const float4 sum =
          make_float4(v[0] * scale[0], v[1] * scale[0], v[2] * scale[1], v[3] * scale[1]);
      store_local(aside[i], has_aside ? sum + load_local(aside[i]) : sum);
    }
    has_aside = true;
  }

  template <int WIDTH>
  DEVICE void finish(Accumulators<WIDTH>& acc, const float4* aside) const {
    const int lower = short(offsets), higher = int(offsets - lower) >> 16;
    acc.unit[0] = Scale::unit(lower), acc.unit[1] = Scale::unit(higher);
    const bool would_underflow = fminf(acc.unit[0], acc.unit[1]) * p.x_unit < 0x1p-126f;
    if (Scale::HAS_STRAYS && __builtin_expect(__any_sync(~0u, would_underflow), false)) {
      acc.carry(fminf(acc.unit[0], 1), fminf(acc.unit[1], 1));
      acc.unit[0] = fmaxf(acc.unit[0], 1), acc.unit[1] = fmaxf(acc.unit[1], 1);
    }
    acc.unit[0] *= p.x_unit, acc.unit[1] *= p.x_unit;
    if (Scale::HAS_STRAYS && has_aside) acc.add(aside);
    if (!Scale::HAS_GLOBAL) return;
    const float2 global = p.global_scale();
    acc.carry(acc.unit[0] * global.x, acc.unit[1] * global.x);
    acc.unit[0] = acc.unit[1] = global.y;
  }
};
