// The gated activations, on vectors. NaN in gives NaN out.
#pragma once

#include "job.h"
#include "vectors.h"

namespace moe {
namespace {

MOE_INLINE Floats at_most(Floats value, float limit) { return select(value > limit, splat(limit), value); }
MOE_INLINE Floats at_least(Floats value, float limit) { return select(value < limit, splat(limit), value); }

// 2^n * e^r with |r| <= ln(2) / 2, where the series to r^6 is good to 2e-7.
MOE_INLINE Floats exponential(Floats x) {
  x = at_most(at_least(x, -87), 87);
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // the sum rounds to a whole number
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (Floats)(((Words)shifted + 127) << 23);
}

MOE_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// Near zero the series keeps the precision that the difference would lose.
MOE_INLINE Floats tanh(Floats x) {
  const Floats s = x * x, series = x * (1 + s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)))));
  return select(s < 0.09f, series, 2 * sigmoid(2 * x) - 1);
}

// Abramowitz and Stegun 7.1.26, good to 1.5e-7.
MOE_INLINE Floats normal_cdf(Floats x) {
  const Floats z = select(x < 0, -x, x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  const Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Floats tail = 0.5f * series * exponential(-z * z);
  return select(x < 0, tail, 1 - tail);
}

MOE_INLINE Floats within(Floats value, float limit) { return at_most(at_least(value, -limit), limit); }

MOE_INLINE Floats activate(const Job& job, Floats gate, Floats up) {
  switch (job.activation) {
    case Activation::kGelu:
      return gate * normal_cdf(gate) * up;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    case Activation::kSwigluOai:
      gate = at_most(gate, job.limit);
      return (within(up, job.limit) + 1) * gate * sigmoid(job.alpha * gate);
    case Activation::kRelu2:
      gate = at_least(gate, 0);
      return gate * gate * up;
    case Activation::kClampSilu:
      gate = at_most(gate, job.limit);
      return gate * sigmoid(gate) * within(up, job.limit);
    case Activation::kSiluClamp:
      return at_most(gate * sigmoid(gate), job.limit) * within(up, job.limit);
    case Activation::kSoftcap:
      return job.alpha * tanh(gate / job.alpha) * sigmoid(gate) * job.limit * tanh(up / job.limit);
    default:
      return gate * sigmoid(gate) * up;
  }
}

}  // namespace
}  // namespace moe
