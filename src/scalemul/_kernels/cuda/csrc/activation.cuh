// What an expert makes of a gate and an up. config.cuh names one as ACTIVATION.
#pragma once
#include "product.cuh"

enum ActivationKind : int { SWIGLU, GEGLU, GEGLU_TANH, CLAMPED_SWIGLU };

DEVICE float sigmoid(float v, float steepness = 1) {
  float power, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(v * (steepness * -1.44269504f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + power));
  return share;
}

DEVICE float activated(const Product& p, float gate, float up) {
  if constexpr (ACTIVATION == SWIGLU) return gate * sigmoid(gate) * up;
  if constexpr (ACTIVATION == GEGLU) return gate * 0.5f * erfcf(gate * -0.70710678f) * up;
  if constexpr (ACTIVATION == GEGLU_TANH)  // (1 + tanh(v)) / 2 is sigmoid(2 v)
    return gate * sigmoid(gate * (1 + 0.044715f * gate * gate), 1.59576912f) * up;
  const float limit = p.stack.limit;
  gate = smaller_or_nan(gate, limit), up = larger_or_nan(smaller_or_nan(up, limit), -limit);
  return gate * sigmoid(gate, p.stack.alpha) * (up + 1);
}
