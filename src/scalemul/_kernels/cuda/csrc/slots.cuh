// A layer's routing as the caller gave it. A slot is one of a token's TOP_K choices.
//
// config.cuh gives TOP_K, and the types Id, RoutingWeight and Result.
#pragma once
#include "product.cuh"

// Packed by unsorted.py. Each pair of strides goes from token to token, and then along one.
struct Slots {
  const Id* ids;
  const void* weights;
  Result::Bits* result;
  i64 id_strides[2], weight_strides[2], result_strides[2];
  i64 first_expert;

  // Within the stack, or -1.
  DEVICE int expert(const Product& p, int token, int choice) const {
    const i64 id = *(const volatile Id*)(ids + token * id_strides[0] + choice * id_strides[1]);
    return u64(id) - first_expert < p.stack.groups ? id - first_expert : -1;
  }

  DEVICE float weight(int token, int choice) const {
    return RoutingWeight::load(weights, token * weight_strides[0] + choice * weight_strides[1]);
  }

  DEVICE void store(int token, int column, float v) const {
    Result::store(result + token * result_strides[0] + column * result_strides[1], v);
  }
};
