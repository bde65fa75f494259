// The kernel as XLA calls it.

#include <string>

#include "experts.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moe {
namespace {

constexpr int kParts = 6;

// `buffers` holds the six arrays of a `Projection` for gate, up and down. One that is absent is empty.
Projection projection(ffi::RemainingArgs buffers, ffi::Span<const int32_t> formats, int which, int inputs) {
  const auto get = [&](int part) { return *buffers.get<ffi::AnyBuffer>(kParts * which + part); };
  const auto data = [](ffi::AnyBuffer buffer) { return buffer.size_bytes() ? buffer.untyped_data() : nullptr; };
  const ffi::AnyBuffer values = get(0), scales = get(1);
  if (!values.size_bytes()) return {};
  const int64_t panels = values.dimensions()[1], all_panels = values.dimensions()[0] * panels;
  const int block = formats[3 * which + 2];
  return {static_cast<Element>(formats[3 * which]),
          static_cast<Scale>(formats[3 * which + 1]),
          block ? block : inputs,
          inputs,
          static_cast<int>(panels),
          static_cast<int64_t>(values.size_bytes()) / all_panels,
          static_cast<int64_t>(scales.size_bytes()) / all_panels,
          static_cast<const uint8_t*>(data(values)),
          static_cast<const uint8_t*>(data(scales)),
          static_cast<const float*>(data(get(2))),
          static_cast<const int8_t*>(data(get(3))),
          static_cast<const float*>(data(get(4))),
          static_cast<const int32_t*>(data(get(5)))};
}

ffi::Error experts(ffi::AnyBuffer x, ffi::BufferR2<ffi::S32> slots, ffi::BufferR2<ffi::F32> gates,
                   ffi::RemainingArgs weights, ffi::Result<ffi::AnyBuffer> y, ffi::Span<const int32_t> formats,
                   int32_t activation, float alpha, float limit, bool gates_on_input, bool integers,
                   std::string_view instruction_set, int32_t threads) {
  const auto& sets = instruction_sets();
  const auto set = std::find_if(sets.begin(), sets.end(), [&](auto& known) { return known.name == instruction_set; });
  if (set == sets.end()) return ffi::Error::InvalidArgument("this CPU cannot run " + std::string(instruction_set));

  const auto up_shape = weights.get<ffi::AnyBuffer>(kParts)->dimensions();
  Job job{};
  job.rows = x.dimensions()[0];
  job.hidden = x.dimensions()[1];
  const int padded_hidden = (job.hidden + kPanel - 1) / kPanel * kPanel;
  job.gate = projection(weights, formats, 0, padded_hidden);
  job.up = projection(weights, formats, 1, padded_hidden);
  job.down = projection(weights, formats, 2, job.up.panels * kPanel);
  job.activation = static_cast<Activation>(activation);
  job.alpha = alpha;
  job.limit = limit;
  job.gates_on_input = gates_on_input;
  job.integers = integers;
  job.bfloat16 = x.element_type() != ffi::F32;
  job.x = x.untyped_data();
  job.y = y->untyped_data();

  const Routes routes{slots.typed_data(), gates.typed_data(), static_cast<int>(slots.dimensions()[1])};
  compute(job, routes, up_shape[0], *set->stages, Team{threads});
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(MoeExperts, moe::experts,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<int32_t>("activation")
                                  .Attr<float>("alpha")
                                  .Attr<float>("limit")
                                  .Attr<bool>("gates_on_input")
                                  .Attr<bool>("integers")
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<int32_t>("threads"));

// It changes with the layout of what Python passes, so that a stale build is noticed. See native.py.
extern "C" int MoeInterface() { return 3; }

// Null past the last.
extern "C" const char* MoeInstructionSet(int index) {
  const auto& sets = moe::instruction_sets();
  return index < static_cast<int>(sets.size()) ? sets[index].name.data() : nullptr;
}

#pragma GCC visibility pop
