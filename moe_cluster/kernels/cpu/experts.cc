// Sorts token-expert pairs by slot, and spreads the stages over threads.
//
//   load rows ▶ for each wave of pairs: gate, up and activation ▶ down, weighted and summed ▶ store rows

#include <cstring>
#include <vector>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "experts.h"

namespace moe {
namespace {

constexpr int kWavePairs = 4096;  // bounds the activations' scratch, whatever the batch
constexpr int kRowsPerTask = 32;
constexpr int64_t kSmallWork = 1 << 19;  // multiplications, which take one thread less time than waking another
constexpr int kRowSkew = 16;  // floats, so that rows a power of two long do not share cache sets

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

// Gate and up read one row, unless either has an order of its own or they want it rounded in different ways.
bool needs_copies(const Job& job) {
  const Projection &gate = job.gate, &up = job.up;
  const bool alike = gate.element == up.element && gate.block == up.block && !gate.zero_points == !up.zero_points;
  return gate.order || up.order || (job.integers && gate.values && !alike);
}

// Kept from call to call: fresh pages would cost more than a small step.
void attach_scratch(Job& job, int64_t pairs) {
  thread_local std::vector<float> memory;
  job.input_stride = job.up.inputs + kRowSkew;
  job.activation_stride = job.down.inputs + kRowSkew;
  const int64_t inputs = job.rows * job.input_stride;
  const int64_t activations = std::min<int64_t>(pairs, kWavePairs) * job.activation_stride;
  const int64_t sums = int64_t{job.rows} * job.down.panels * kPanel;
  const int64_t copies = needs_copies(job) ? 2 * std::min<int64_t>(pairs, kWavePairs) * job.input_stride : 0;
  const size_t size = inputs + activations + sums + copies + kRowSkew;
  if (memory.size() < size) memory = std::vector<float>(size);
  job.inputs = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
  job.activations = job.inputs + inputs;
  job.sums = job.activations + activations;
  job.copies = copies ? job.sums + sums : nullptr;
}

void run(const Job& job, Work& work, const Stages& stages, const Team& team) {
  const auto for_each_row = [&](void (*stage)(const Job&, int)) {
    const int rows = work.rows.size();
    team.parallel_for((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task) {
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
    if (job.copies) team.parallel_for(count, [&](int group) { stages.copy_rows(job, wave[group]); });
    // Enough tasks to even the threads out, and no more: a task's first panel may arrive without prefetch.
    const int panels = job.up.panels, parts = std::min(panels, (6 * team.threads + count - 1) / count);
    team.parallel_for(count * parts, [&](int task) {
      const int part = task % parts, next = std::min(task + team.threads, count * parts - 1);
      const int64_t then = int64_t{wave[next / parts].slot} * panels + panels * (next % parts) / parts;
      stages.gate_and_up(job, wave[task / parts], panels * part / parts, panels * (part + 1) / parts, then);
    });
    team.parallel_for(job.down.panels, [&](int panel) {
      const int next = std::min(panel + team.threads, job.down.panels - 1);
      stages.down(job, wave, count, panel, int64_t{wave[0].slot} * job.down.panels + next);
    });
  }
  for_each_row(stages.store_row);
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", &kAvx512Bf16});
    if (vnni) sets.push_back({"avx512_vnni", &kAvx512Vnni});
    if (avx512) sets.push_back({"avx512", &kAvx512});
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", &kAvx2});
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon_dot", &kNeonDot});
#elif defined(__aarch64__) && defined(__APPLE__)
    sets.push_back({"neon_dot", &kNeonDot});
#endif
    sets.push_back({"portable", &kPortable});
    sets.push_back({"avx512_emulated", &kAvx512Emulated});
    return sets;
  }();
  return sets;
}

void compute(Job job, Routes routes, int num_slots, const Stages& stages, Team team) {
  Work work = sort_pairs(routes.slots, routes.gates, job.rows, routes.top_k, num_slots);
  if (static_cast<int>(work.rows.size()) < job.rows)
    std::memset(job.y, 0, int64_t{job.rows} * job.hidden * (job.bfloat16 ? 2 : 4));
  if (int64_t{3} * job.up.inputs * job.down.inputs * static_cast<int64_t>(work.pairs.size()) < kSmallWork) team.threads = 1;
  attach_scratch(job, work.pairs.size());
  run(job, work, stages, team);
}

}  // namespace moe
