// Two ways for a slice's activations to reach the decode kernel's lanes. X_IS_STAGED picks one.
// load() starts them on their way, end_slice() follows each turn to load, and take() waits.
#pragma once
#include "decode_shape.cuh"

// The token that this lane gives mma.
DEVICE int own_token(const Product& p, int tile) {
  return min(tile * 8 + lane_index() / 4, p.m - 1);
}

struct IntoRegisters {
  struct Held {
    Activations x;
  };

  const WeightPlace place;
  const u8* rows[TOKEN_TILES];

  DEVICE IntoRegisters(const Product& p, WeightPlace place, int) : place(place) {
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
      rows[t] = kept(p.x + p.source_of(own_token(p, t)) * p.x_stride * X_BYTES);
  }

  DEVICE void load(Held& into, int slice, int) const {
#pragma unroll
    for (int i = 0; i < PIECES; i++)
#pragma unroll
      for (int t = 0; t < TOKEN_TILES * X_LOADS; t++)
        into.x[i][t / X_LOADS][t % X_LOADS] = load_bytes16(
            rows[t / X_LOADS] + (u64{place.clamped(slice, i)} * X_LOADS + t % X_LOADS) * 16);
  }

  static DEVICE void end_slice() {}

  DEVICE void take(Activations& x, const Held& from, int) const {
#pragma unroll
    for (int i = 0; i < PIECES; i++)
#pragma unroll
      for (int t = 0; t < TOKEN_TILES * X_LOADS; t++)
        x[i][t / X_LOADS][t % X_LOADS] = from.x[i][t / X_LOADS][t % X_LOADS];
  }
};

// Beside 4-bit codes the activations are four times as many bytes, and a lane's lie 64 bytes from
// the next lane's. Copied through the warp's own shared memory, they come in whole lines and take
// no register while they do.
struct ThroughShared {
  static constexpr int SLICE_BYTES = SLICE_K * X_BYTES, CHUNKS = SLICE_BYTES / 16;
  static constexpr int AT_ONCE = 32 / CHUNKS;  // tokens

  struct Held {};

  const Product& p;
  const Place<16 / X_BYTES> place;
  const u8* source;
  u32 copied, own[TOKEN_TILES];
  int tokens;  // from this lane's first on
  int gathered[IS_GATHERED ? TOKENS / AT_ONCE : 1];  // their rows of x

  // Neighbours swap in every second 128 bytes, or lanes 0 and 2 of a quad would share banks.
  static DEVICE int place_of(int chunk) {
    return (W_PER_BYTE == 2 ? chunk ^ chunk / 8 % 2 : chunk) * 16;
  }

  DEVICE ThroughShared(const Product& p, WeightPlace, int warp)
      : p(p), place(p, lane_index() % CHUNKS) {
    const int lane = lane_index();
    const u32 lines = __cvta_generic_to_shared(line_of(warp, 0));
    tokens = kept(p.m - lane / CHUNKS);
    source = IS_GATHERED ? p.x : kept(p.x + p.source_of(lane / CHUNKS) * p.x_stride * X_BYTES);
#pragma unroll
    for (int i = 0; i < TOKENS / AT_ONCE * IS_GATHERED; i++)
      gathered[i] = p.source_of(i * AT_ONCE + lane / CHUNKS);
    copied = kept(lines + lane / CHUNKS * TOKEN_BYTES + place_of(lane % CHUNKS));
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
      own[t] = kept(lines + own_token(p, t) * TOKEN_BYTES + place_of(lane % 4 * X_LOADS));
  }

  DEVICE void load(Held&, int slice, int slot) const {
    const u8 *start = source + u64{place.clamped(slice)} * 16, *from = start;
    __syncwarp();  // every lane has taken what was there
#pragma unroll
    for (int first = 0; first < TOKENS; first += AT_ONCE, from += AT_ONCE * X_BYTES * p.x_stride) {
      if (TOKENS == 8 && first == AT_ONCE && p.m <= AT_ONCE) break;
      if (IS_GATHERED) from = start + gathered[first / AT_ONCE] * p.x_stride * X_BYTES;
      if (first < tokens)
        copy_to_shared<4>(copied + first * TOKEN_BYTES + slot * SLICE_BYTES, from);
    }
  }

  static DEVICE void end_slice() { end_batch_of_copies(); }

  DEVICE void take(Activations& x, const Held&, int slot) const {
    wait_for_batches<DEPTH - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PIECES; i++)
#pragma unroll
      for (int t = 0; t < TOKEN_TILES * X_LOADS; t++) {
        const int nth = t % X_LOADS;
        const u32 first = own[t / X_LOADS], odd = nth % 2 * 16;
        const u32 at = W_PER_BYTE == 2 ? first ^ odd : first + odd;
        x[i][t / X_LOADS][nth] =
            load_shared_bytes16(at + slot * SLICE_BYTES + (i * 4 * X_LOADS + nth / 2 * 2) * 16);
      }
  }
};

using Tokens = Either<X_IS_STAGED, ThroughShared, IntoRegisters>;
