// What the kernels on rows share: loops that the compiler vectorises, for the instructions that the CPU turns out to
// have.
#pragma once

#include <ATen/Version.h>

#include <bit>

#include "runtime.h"

namespace npusim {

// A cached core may be loaded on another CPU, so only these functions, and what they inline, use newer instructions.
// They take the loop by value, or a store of bytes might change its bounds and it would stay scalar.
#ifdef __x86_64__
template <typename Loop>
__attribute__((target("avx2,fma"), flatten)) void run_with_avx2(Loop loop) {
  loop();
}

template <typename Loop>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"), flatten)) void run_with_avx512(Loop loop) {
  loop();
}

// As ATen finds it, so ATEN_CPU_CAPABILITY lowers it for both.
inline int vector_bits() {
  static const int bits = at::get_cpu_capability() == "AVX512" ? 512 : at::get_cpu_capability() == "AVX2" ? 256 : 128;
  return bits;
}
#endif

#define NPUSIM_INLINED __attribute__((always_inline))

template <typename Loop>
void vectorised(const Loop& loop) {
#ifdef __x86_64__
  if (vector_bits() == 512) return run_with_avx512(loop);
  if (vector_bits() == 256) return run_with_avx2(loop);
#endif
  loop();
}

// `condition ? a : b` without a branch, which g++ keeps between floats for fear of a trap.
NPUSIM_INLINED inline uint32_t either(bool condition, uint32_t a, uint32_t b) {
  return b ^ ((a ^ b) & -uint32_t{condition});
}

NPUSIM_INLINED inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
NPUSIM_INLINED inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Each dtype as its bits, with conversions that give what c10's do. Those have branches, so loops over them stay
// scalar.
struct Float32 {
  using Bits = float;
  NPUSIM_INLINED static float widen(float value) { return value; }
  NPUSIM_INLINED static float round(float value) { return value; }
};

struct BFloat16 {
  using Bits = uint16_t;
  NPUSIM_INLINED static float widen(uint16_t bits) { return float_of(uint32_t{bits} << 16); }
  NPUSIM_INLINED static uint16_t round(float value) {
    const uint32_t bits = bits_of(value);
    return either(value != value, 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Bits = uint16_t;

  NPUSIM_INLINED static float widen(uint16_t bits) {
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + either(size >= 0x7c00, 224 << 23, 112 << 23);
    return float_of(either(size < 0x400, bits_of(size * 0x1p-24f), normal) | uint32_t(bits & 0x8000) << 16);
  }

  NPUSIM_INLINED static uint16_t round(float value) {
    const int32_t size = bits_of(value) & 0x7fffffff;
    const uint32_t tiny = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);  // the sum rounds to steps of 2^-24
    const uint32_t normal = uint32_t(size - (112 << 23)) + 0xfff + (size >> 13 & 1) >> 13;
    const uint32_t huge = either(size > 0x7f800000, 0x7e00, 0x7c00);
    return either(size < 113 << 23, tiny, either(size < 143 << 23, normal, huge)) | (bits_of(value) >> 16 & 0x8000);
  }
};

template <typename Function>
void with_format(at::ScalarType dtype, const Function& function) {
  if (dtype == at::kBFloat16) return function(BFloat16());
  if (dtype == at::kHalf) return function(Float16());
  TORCH_CHECK(dtype == at::kFloat, "a kernel on rows takes no ", dtype);
  function(Float32());
}

}  // namespace npusim
