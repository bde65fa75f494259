// The kernel as XLA calls it.

#include <string>

#include "experts.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moe {
namespace {

constexpr int kArrays = 6;

const Stages* stages_named(std::string_view name) {
  for (const InstructionSet& set : instruction_sets())
    if (set.name == name) return set.stages;
  return nullptr;
}

ffi::Error cannot_run(std::string_view name) { return ffi::Error::InvalidArgument("this CPU cannot run " + std::string(name)); }

template <class T>
const T* data_or_null(ffi::AnyBuffer buffer) {
  return buffer.size_bytes() ? static_cast<const T*>(buffer.untyped_data()) : nullptr;
}

// `buffers` holds the six arrays of a `Projection` for gate, up and down. One that is absent is empty.
Projection projection(ffi::RemainingArgs buffers, ffi::Span<const int32_t> formats, int which, int inputs) {
  const auto get = [&](int array) { return *buffers.get<ffi::AnyBuffer>(kArrays * which + array); };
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
          data_or_null<uint8_t>(values),
          data_or_null<uint8_t>(scales),
          data_or_null<float>(get(2)),
          data_or_null<int8_t>(get(3)),
          data_or_null<float>(get(4)),
          data_or_null<int32_t>(get(5))};
}

ffi::Error experts(ffi::AnyBuffer x, ffi::BufferR2<ffi::S32> slots, ffi::BufferR2<ffi::F32> gates,
                   ffi::RemainingArgs weights, ffi::Result<ffi::AnyBuffer> y, ffi::Span<const int32_t> formats,
                   int32_t activation, float alpha, float limit, bool gates_on_input, bool integers,
                   std::string_view instruction_set, int32_t threads) {
  const Stages* stages = stages_named(instruction_set);
  if (!stages) return cannot_run(instruction_set);

  const auto up_shape = weights.get<ffi::AnyBuffer>(kArrays)->dimensions();
  Job job{};
  job.rows = x.dimensions()[0];
  job.hidden = x.dimensions()[1];
  const int padded_hidden = (job.hidden + kPanel - 1) / kPanel * kPanel;
  const Part part{projection(weights, formats, 0, padded_hidden), projection(weights, formats, 1, padded_hidden),
                  projection(weights, formats, 2, up_shape[1] * kPanel), 0, static_cast<int32_t>(up_shape[0])};
  job.activation = static_cast<Activation>(activation);
  job.alpha = alpha;
  job.limit = limit;
  job.gates_on_input = gates_on_input;
  job.integers = integers;
  job.bfloat16 = x.element_type() != ffi::F32;
  job.x = x.untyped_data();
  job.y = y->untyped_data();

  const Routes routes{slots.typed_data(), gates.typed_data(), static_cast<int>(slots.dimensions()[1])};
  compute(job, &part, 1, routes, *stages, Team{threads});
  return ffi::Error::Success();
}

// Without a weight, `x` is the logits. `rule` holds the bytes of a `Rule`.
ffi::Error routing(ffi::AnyBuffer x, ffi::AnyBuffer weight, ffi::AnyBuffer bias, ffi::AnyBuffer selection_bias,
                   ffi::ResultBufferR2<ffi::S32> ids, ffi::ResultBufferR2<ffi::F32> gates, ffi::Span<const int32_t> rule,
                   std::string_view instruction_set, int32_t threads) {
  const Stages* stages = stages_named(instruction_set);
  if (!stages) return cannot_run(instruction_set);
  Router router{data_or_null<float>(weight), data_or_null<float>(bias), data_or_null<float>(selection_bias), {}};
  std::memcpy(&router.rule, rule.begin(), sizeof router.rule);
  const auto shape = x.dimensions();
  const Rows rows{x.untyped_data(), static_cast<int>(shape[0]), static_cast<int>(shape[1]), x.element_type() != ffi::F32};
  route(router, rows, router.weight ? nullptr : data_or_null<float>(x), *stages, Team{threads}, ids->typed_data(), gates->typed_data());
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(MoeRouting, moe::routing,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("rule")
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<int32_t>("threads"));

// It changes with the layout of what Python passes, so that a stale build is noticed. See native.py.
extern "C" int MoeInterface() { return 5; }

// Null past the last.
extern "C" const char* MoeInstructionSet(int index) {
  const auto& sets = moe::instruction_sets();
  return index < static_cast<int>(sets.size()) ? sets[index].name.data() : nullptr;
}

#pragma GCC visibility pop
