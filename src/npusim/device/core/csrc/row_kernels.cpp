// The hottest fused operators in one pass over each row. ops/row_kernels.py says when they serve; the Python bodies are
// their reference.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include "vectors.h"

namespace npusim {
namespace {

// Calls `visit` with the address of each row, along the last dimension, of some tensors. Their other dimensions
// broadcast to those of the first, and the first `written` of them are written.
// ATen's own loop has the threads. Calling OpenMP from here would need its flags and library at the build.
void for_each_row(c10::ArrayRef<at::Tensor> tensors, size_t written, int64_t work_per_row,
                  c10::function_ref<void(char* const*)> visit) {
  c10::SmallVector<int64_t, 6> shape(tensors[0].sizes());
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).resize_outputs(false).set_check_mem_overlap(false);
  config.declare_static_shape(shape, {int64_t(shape.size()) - 1});
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto& tensor = tensors[index];
    TORCH_CHECK(tensor.is_cpu() && tensor.dim() && (tensor.stride(-1) == 1 || tensor.size(-1) == 1),
                "a kernel on rows needs them dense");
    shape.back() = tensor.size(-1);
    if (index < written)
      config.add_output(tensor);
    else
      config.add_owned_const_input(tensor.sizes() == c10::IntArrayRef(shape) ? tensor : tensor.expand(shape));
  }
  const auto loop = [&](char** first, const int64_t* strides, int64_t inner, int64_t outer) {
    const size_t count = tensors.size();
    c10::SmallVector<char*, 6> rows(count);
    for (int64_t across = 0; across < outer; ++across) {
      for (int64_t down = 0; down < inner; ++down) {
        for (size_t at = 0; at < count; ++at) rows[at] = first[at] + down * strides[at] + across * strides[count + at];
        visit(rows.data());
      }
    }
  };
  config.build().for_each(loop, std::max<int64_t>(1, at::internal::GRAIN_SIZE / std::max<int64_t>(1, work_per_row)));
}

constexpr float kRounder = 0x1.8p23f;  // a sum with this has the nearest integer in its low bits

at::Tensor new_rows(const at::Tensor& like, int64_t width, at::ScalarType dtype) {
  c10::SmallVector<int64_t, 6> shape(like.sizes());
  shape.back() = width;
  return at::detail::empty_cpu(shape, dtype);
}

// Within two units of the last place. It is infinite from 88.4, and never quite zero, which suits `1 + exp(x)`.
NPUSIM_INLINED inline float exponential(float x) {
  x = float_of(either(x < -87.f, bits_of(-87.f), either(x > 89.f, bits_of(89.f), bits_of(x))));
  const float rounded = x * 1.44269504f + kRounder, twos = rounded - kRounder;
  const float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  const float high = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  return (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * high)))) * float_of(bits_of(rounded) + 127 << 23);
}

at::Tensor swiglu_rows(const at::Tensor& x) {
  const int64_t width = x.size(-1) / 2;
  auto result = new_rows(x, width, x.scalar_type());
  with_format(x.scalar_type(), [&]<typename Format>(Format) {
    using Bits = typename Format::Bits;
    for_each_row({result, x}, 1, width, [width](char* const* rows) {
      vectorised([width, out = (Bits*)rows[0], in = (const Bits*)rows[1]]() NPUSIM_INLINED {
#pragma omp simd
        for (int64_t at = 0; at < width; ++at) {
          const float gate = Format::widen(in[at]);
          out[at] = Format::round(gate / (1 + exponential(-gate)) * Format::widen(in[width + at]));
        }
      });
    });
  });
  return result;
}

// Combines `term(value)` over a row, from zero. Separate lanes vectorise, and keep the error of a long sum small.
template <typename Format, typename Term, typename Combine>
NPUSIM_INLINED inline auto reduce(const typename Format::Bits* row, int64_t width, Term term, Combine combine) {
  constexpr int64_t kLanes = 32;
  decltype(term(0.f)) lanes[kLanes] = {}, whole = 0;
  int64_t start = 0;
  for (; start + kLanes <= width; start += kLanes) {
#pragma omp simd
    for (int64_t at = 0; at < kLanes; ++at) lanes[at] = combine(lanes[at], term(Format::widen(row[start + at])));
  }
  for (; start < width; ++start) whole = combine(whole, term(Format::widen(row[start])));
  for (const auto lane : lanes) whole = combine(whole, lane);
  return whole;
}

std::tuple<at::Tensor, at::Tensor> rms_norm_rows(const at::Tensor& x, const at::Tensor& gamma, double epsilon) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(gamma.size(-1) == width && gamma.dtype() == x.dtype(), "gamma must be like a row of the input");
  auto result = new_rows(x, width, x.scalar_type()), rstd = new_rows(x, 1, at::kFloat);
  with_format(x.scalar_type(), [&]<typename Format>(Format) {
    using Bits = typename Format::Bits;
    for_each_row({result, rstd, x, gamma}, 2, width, [width, epsilon](char* const* rows) {
      vectorised([=, out = (Bits*)rows[0], in = (const Bits*)rows[2], by = (const Bits*)rows[3]]() NPUSIM_INLINED {
        const float squares = reduce<Format>(in, width, [](float value) { return value * value; }, std::plus());
        const float scale = *(float*)rows[1] = 1 / std::sqrt(squares / width + float(epsilon));
#pragma omp simd
        for (int64_t at = 0; at < width; ++at)
          out[at] = Format::round(Format::widen(in[at]) * scale * Format::widen(by[at]));
      });
    });
  });
  return {result, rstd};
}

// The mode "half".
at::Tensor rotate_rows(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const int64_t half = x.size(-1) / 2;
  for (const auto& each : {x, cos, sin})
    TORCH_CHECK(each.size(-1) == 2 * half && each.dtype() == x.dtype(), "the tables must be like rows of the input");
  auto result = new_rows(x, 2 * half, x.scalar_type());
  with_format(x.scalar_type(), [&]<typename Format>(Format) {
    using Bits = typename Format::Bits;
    for_each_row({result, x, cos, sin}, 1, 2 * half, [half](char* const* rows) {
      vectorised([half, out = (Bits*)rows[0], in = (const Bits*)rows[1], cos = (const Bits*)rows[2],
                  sin = (const Bits*)rows[3]]() NPUSIM_INLINED {
#pragma omp simd
        for (int64_t at = 0; at < half; ++at) {
          const float first = Format::widen(in[at]), second = Format::widen(in[half + at]);
          out[at] = Format::round(first * Format::widen(cos[at]) - second * Format::widen(sin[at]));
          out[half + at] =
              Format::round(second * Format::widen(cos[half + at]) + first * Format::widen(sin[half + at]));
        }
      });
    });
  });
  return result;
}

// To int8, by the largest magnitude of each row. Returns the scales too.
std::tuple<at::Tensor, at::Tensor> quantise_rows(const at::Tensor& x) {
  const int64_t width = x.size(-1);
  auto codes = new_rows(x, width, at::kChar), scales = new_rows(x, 1, at::kFloat);
  with_format(x.scalar_type(), [&]<typename Format>(Format) {
    using Bits = typename Format::Bits;
    for_each_row({codes, scales, x}, 2, width, [width](char* const* rows) {
      vectorised([=, out = (int8_t*)rows[0], in = (const Bits*)rows[2]]() NPUSIM_INLINED {
        // Magnitudes are in the order of their bits, with NaN last.
        const auto magnitude = [](float value) { return int32_t(bits_of(value) & 0x7fffffff); };
        const int32_t most = reduce<Format>(in, width, magnitude, [](int32_t a, int32_t b) { return a > b ? a : b; });
        const float scale = *(float*)rows[1] = float_of(most) / 127;
#pragma omp simd
        for (int64_t at = 0; at < width; ++at) {
          const uint32_t steps = bits_of(Format::widen(in[at]) / scale);
          const int32_t size = steps & 0x7fffffff, bound = bits_of(127.f) + (steps >> 31 << 17);  // or 128, if negative
          const uint32_t kept = either(size > 0x7f800000, 0, size < bound ? size : bound);        // NaN becomes zero
          out[at] = bits_of(float_of(kept | (steps & 0x80000000)) + kRounder);
        }
      });
    });
  });
  return {codes, scales};
}

// `count` rows, with row t of `x` in each of those that `slots[t]` names. Each row is read once.
at::Tensor spread_rows(const at::Tensor& x, const at::Tensor& slots, int64_t count) {
  TORCH_CHECK(x.dim() == 2 && slots.scalar_type() == at::kInt, "spread_rows takes a matrix and int32 slots");
  const int64_t bytes = x.size(1) * x.itemsize(), copies = slots.size(-1);
  at::Tensor result = at::detail::empty_cpu({count, x.size(1)}, x.scalar_type());
  for_each_row({x, slots}, 0, copies * x.size(1), [=, out = (char*)result.mutable_data_ptr()](char* const* rows) {
    for (const int32_t slot : c10::ArrayRef((const int32_t*)rows[1], copies)) {
      if (0 <= slot && slot < count) std::memcpy(out + slot * bytes, rows[0], bytes);
    }
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("swiglu_rows", torch::dispatch(c10::DispatchKey::CPU, &swiglu_rows));
  m.def("rms_norm_rows", torch::dispatch(c10::DispatchKey::CPU, &rms_norm_rows));
  m.def("rotate_rows", torch::dispatch(c10::DispatchKey::CPU, &rotate_rows));
  m.def("quantise_rows", torch::dispatch(c10::DispatchKey::CPU, &quantise_rows));
  m.def("spread_rows", torch::dispatch(c10::DispatchKey::CPU, &spread_rows));
}

}  // namespace npusim
