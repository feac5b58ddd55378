// The widening kernel's epilogue for an expert's first product.
//
// Warps take turns holding 16 gates and the 16 ups that go with them. Their FP32 sums meet in
// shared memory, 32 tokens at a time, and come back turned: eight neighbours in y for each thread.
#pragma once
#include "activation.cuh"
#include "widening_scales.cuh"

struct GatedEpilogue {
  static constexpr int CHUNK = 32, PITCH = (64 + 4) * 4;  // the padding spreads tokens over banks

  // `p` is the tile's part of the product.
  template <class Output, int WIDTH>
  static DEVICE void store(const Product& p, const Consumer& self, const Accumulators<WIDTH>& acc,
                           Tile tile) {
    const u32 staging = self.ring.staging + self.group * CHUNK * PITCH;
    const u32 to = staging + self.lane % 4 * 2 * PITCH + (self.warp * 16 + self.lane / 4) * 4;
    const int row = tile.row + own_row(self);
    const float bias[2] = {p.bias_of(row), p.bias_of(row + 8)};

    const int token = self.warp * 8 + self.lane / 4, eight = self.lane % 4;
    const u32 from = staging + token * PITCH + (eight / 2 * 32 + eight % 2 * 8) * 4;
    const int column = tile.row / 2 + self.group * 32 + eight * 8;
#pragma unroll
    for (int first = 0; first < WIDTH; first += CHUNK) {
      sync_threads(OWN_GROUP + self.group, 128);
#pragma unroll
      for (int i = 0; i < CHUNK / 2 && first / 2 + i < WIDTH / 2; i++)
        store_shared4(to + (i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8 * 4,
                      acc.value[first / 2 + i] * acc.unit[i / 2 % 2] + bias[i / 2 % 2]);
      sync_threads(OWN_GROUP + self.group, 128);
      if (first + token < p.m && column < p.stack.y_width)
        *(Bytes16*)p.at<Output>(first + token, column) = activated_eight<Output>(p, from);
    }
  }

  template <class Output>
  static DEVICE Bytes16 activated_eight(const Product& p, u32 gates) {
    Bytes16 pairs;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float4 gate = load_shared16(gates + i * 16), up = load_shared16(gates + 64 + i * 16);
      pairs.word[i * 2] = Output::pack(activated(p, gate.x, up.x), activated(p, gate.y, up.y));
      pairs.word[i * 2 + 1] = Output::pack(activated(p, gate.z, up.z), activated(p, gate.w, up.w));
    }
    return pairs;
  }
};
