// The custom call: sorts token-expert pairs by slot, and spreads the stages over threads.
//
//   load rows ▶ for each wave of pairs: gate, up and activation ▶ down, weighted and summed ▶ store rows

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "job.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moe {
namespace {

constexpr int kWavePairs = 1024;  // bounds the activations' scratch, whatever the batch
constexpr int kRowsPerTask = 32;
constexpr int kRowSkew = 16;  // floats, so that rows a power of two long do not share cache sets

struct InstructionSet {
  std::string_view name;
  const Stages* stages;
};

// What this CPU can run, fastest first.
const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      sets.push_back({"avx512_bf16", &kAvx512Bf16});
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", &kAvx2});
#endif
    sets.push_back({"portable", &kPortable});
    sets.push_back({"avx512_emulated", &kAvx512Emulated});
    return sets;
  }();
  return sets;
}

struct Work {
  std::vector<Pair> pairs;  // by slot, and within a slot by row
  std::vector<Group> groups;
  std::vector<int> rows;  // that have a pair
};

Work sort_pairs(const int32_t* slots, const float* gates, int rows, int top_k, int num_slots) {
  const auto here = [&](int64_t pair) { return slots[pair] >= 0 && slots[pair] < num_slots; };
  std::vector<int> cursor(num_slots + 1);
  for (int64_t pair = 0; pair < int64_t{rows} * top_k; ++pair)
    if (here(pair)) ++cursor[slots[pair] + 1];
  for (int slot = 0; slot < num_slots; ++slot) cursor[slot + 1] += cursor[slot];

  Work work;
  work.pairs.resize(cursor[num_slots]);
  for (int slot = 0; slot < num_slots; ++slot) {
    const int count = cursor[slot + 1] - cursor[slot], parts = (count + kGroupRows - 1) / kGroupRows;
    if (count == 0) continue;
    const int size = ((count + parts - 1) / parts + 5) / 6 * 6;  // even parts of whole register tiles
    for (int done = 0; done < count; done += size)
      work.groups.push_back({slot, std::min(size, count - done), 0, &work.pairs[cursor[slot] + done]});
  }
  for (int row = 0; row < rows; ++row) {
    for (int64_t pair = int64_t{row} * top_k; pair < int64_t{row + 1} * top_k; ++pair) {
      if (!here(pair)) continue;
      work.pairs[cursor[slots[pair]]++] = {row, gates[pair]};
      if (work.rows.empty() || work.rows.back() != row) work.rows.push_back(row);
    }
  }
  return work;
}

// Kept from call to call: fresh pages would cost more than a small step.
void attach_scratch(Job& job, int64_t pairs) {
  thread_local std::vector<float> memory;
  job.input_stride = job.gate.inputs + kRowSkew;
  job.activation_stride = job.down.inputs + kRowSkew;
  const int64_t inputs = job.rows * job.input_stride;
  const int64_t activations = std::min<int64_t>(pairs, kWavePairs) * job.activation_stride;
  const size_t size = inputs + activations + int64_t{job.rows} * job.down.panels * kPanel + kRowSkew;
  if (memory.size() < size) memory = std::vector<float>(size);
  job.inputs = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
  job.activations = job.inputs + inputs;
  job.sums = job.activations + activations;
}

void run(const Job& job, Work& work, const Stages& stages, int threads) {
  Pool& pool = Pool::shared();
  const auto for_each_row = [&](void (*stage)(const Job&, int)) {
    const int rows = work.rows.size();
    pool.parallel_for((rows + kRowsPerTask - 1) / kRowsPerTask, threads, [&](int task) {
      for (int i = task * kRowsPerTask; i < std::min(rows, (task + 1) * kRowsPerTask); ++i) stage(job, work.rows[i]);
    });
  };
  for_each_row(stages.load_row);
  for (size_t first = 0; first < work.groups.size();) {
    Group* wave = &work.groups[first];
    int count = 0;
    for (int pairs = 0; first < work.groups.size() && pairs + wave[count].count <= kWavePairs; ++first, ++count) {
      wave[count].first = pairs;
      pairs += wave[count].count;
    }
    // Enough tasks to even the threads out, and no more: a task's first panel arrives without prefetch.
    const int panels = job.gate.panels, parts = std::min(panels, (12 * threads + count - 1) / count);
    pool.parallel_for(count * parts, threads, [&](int task) {
      const int part = task % parts;
      stages.gate_and_up(job, wave[task / parts], panels * part / parts, panels * (part + 1) / parts);
    });
    pool.parallel_for(job.down.panels, threads, [&](int panel) { stages.down(job, wave, count, panel); });
  }
  for_each_row(stages.store_row);
}

// `buffers` holds values, scales and bias for gate, up and down. One that is absent is empty.
Projection projection(ffi::RemainingArgs buffers, ffi::Span<const int32_t> formats, int which, int inputs) {
  const auto get = [&](int part) { return *buffers.get<ffi::AnyBuffer>(3 * which + part); };
  const auto data = [](ffi::AnyBuffer buffer) { return buffer.size_bytes() ? buffer.untyped_data() : nullptr; };
  const ffi::AnyBuffer values = get(0), scales = get(1);
  const int64_t panels = values.dimensions()[1], all_panels = values.dimensions()[0] * panels;
  const int block = formats[2 * which + 1];
  return {static_cast<Element>(formats[2 * which]),
          block ? block : inputs,
          inputs,
          static_cast<int>(panels),
          static_cast<int64_t>(values.size_bytes()) / all_panels,
          static_cast<int64_t>(scales.size_bytes()) / all_panels,
          static_cast<const uint8_t*>(data(values)),
          static_cast<const uint8_t*>(data(scales)),
          static_cast<const float*>(data(get(2)))};
}

ffi::Error experts(ffi::AnyBuffer x, ffi::BufferR2<ffi::S32> slots, ffi::BufferR2<ffi::F32> gates,
                   ffi::RemainingArgs weights, ffi::Result<ffi::AnyBuffer> y, ffi::Span<const int32_t> formats,
                   int32_t activation, float alpha, float limit, bool gates_on_input, std::string_view instruction_set,
                   int32_t threads) {
  const auto& sets = instruction_sets();
  const auto set = std::find_if(sets.begin(), sets.end(), [&](auto& known) { return known.name == instruction_set; });
  if (set == sets.end()) return ffi::Error::InvalidArgument("this CPU cannot run " + std::string(instruction_set));

  const auto gate_shape = weights.get<ffi::AnyBuffer>(0)->dimensions();
  Job job{};
  job.rows = x.dimensions()[0];
  job.hidden = x.dimensions()[1];
  const int padded_hidden = (job.hidden + kPanel - 1) / kPanel * kPanel;
  job.gate = projection(weights, formats, 0, padded_hidden);
  job.up = projection(weights, formats, 1, padded_hidden);
  job.down = projection(weights, formats, 2, job.gate.panels * kPanel);
  job.activation = static_cast<Activation>(activation);
  job.alpha = alpha;
  job.limit = limit;
  job.gates_on_input = gates_on_input;
  job.bfloat16 = x.element_type() != ffi::F32;
  job.x = x.untyped_data();
  job.y = y->untyped_data();

  Work work = sort_pairs(slots.typed_data(), gates.typed_data(), job.rows, slots.dimensions()[1], gate_shape[0]);
  if (static_cast<int>(work.rows.size()) < job.rows) std::memset(job.y, 0, y->size_bytes());
  attach_scratch(job, work.pairs.size());
  run(job, work, *set->stages, threads);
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
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<int32_t>("threads"));

// Null past the last.
extern "C" const char* MoeInstructionSet(int index) {
  const auto& sets = moe::instruction_sets();
  return index < static_cast<int>(sets.size()) ? sets[index].name.data() : nullptr;
}

#pragma GCC visibility pop
