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

// One part's pairs.
struct Work {
  std::vector<Pair> pairs;  // by slot, and within a slot by row
  std::vector<Group> groups;
};

// Marks each row that has a pair.
Work sort_pairs(Routes routes, const Part& part, std::vector<char>& is_routed) {
  const int rows = is_routed.size(), top_k = routes.top_k;
  const auto slot_of = [&](int64_t pair) { return int64_t{routes.slots[pair]} - part.first_slot; };
  const auto here = [&](int64_t pair) { return slot_of(pair) >= 0 && slot_of(pair) < part.slots; };
  std::vector<int> cursor(part.slots + 1);
  for (int64_t pair = 0; pair < int64_t{rows} * top_k; ++pair)
    if (here(pair)) ++cursor[slot_of(pair) + 1];
  for (int slot = 0; slot < part.slots; ++slot) cursor[slot + 1] += cursor[slot];

  Work work;
  work.pairs.resize(cursor[part.slots]);
  for (int slot = 0; slot < part.slots; ++slot) {
    const int count = cursor[slot + 1] - cursor[slot], groups = (count + kGroupRows - 1) / kGroupRows;
    if (count == 0) continue;
    const int size = ((count + groups - 1) / groups + 5) / 6 * 6;  // even groups of whole register tiles
    for (int done = 0; done < count; done += size)
      work.groups.push_back({slot, std::min(size, count - done), 0, &work.pairs[cursor[slot] + done]});
  }
  for (int row = 0; row < rows; ++row) {
    for (int64_t pair = int64_t{row} * top_k; pair < int64_t{row + 1} * top_k; ++pair) {
      if (!here(pair)) continue;
      work.pairs[cursor[slot_of(pair)]++] = {row, routes.gates[pair]};
      is_routed[row] = true;
    }
  }
  return work;
}

Form quickest_form(const Job& job, const Stages& stages) {
  if (job.integers) return Form::kBytes;
  const auto all = [&](auto holds) { return job.bfloat16 && (!job.gate.values || holds(job.gate)) && holds(job.up) && holds(job.down); };
  const auto is_whole = [](const Projection& of) { return of.element >= Element::kInt8 && of.block % 8 == 0; };
  const auto fits_pairs = [](const Projection& of) {
    return (of.element == Element::kBfloat16 || of.element == Element::kFp8) && of.block % 8 == 0;
  };
  if (stages.has_shorts && all(is_whole)) return Form::kShorts;
  return stages.has_pairs && all(fits_pairs) ? Form::kPairs : Form::kFloats;
}

// Gate and up read one row, unless either has an order of its own or they want it rounded in different ways.
bool needs_copies(const Job& job) {
  const Projection &gate = job.gate, &up = job.up;
  const bool alike = gate.element == up.element && gate.block == up.block && !gate.zero_points == !up.zero_points;
  return gate.order || up.order || (is_integer(job.form) && gate.values && !alike);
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

void for_each_row(const Job& job, const std::vector<int>& rows, const Team& team, void (*stage)(const Job&, int)) {
  const int count = rows.size();
  team.parallel_for((count + kRowsPerTask - 1) / kRowsPerTask, [&](int task) {
    for (int i = task * kRowsPerTask; i < std::min(count, (task + 1) * kRowsPerTask); ++i) stage(job, rows[i]);
  });
}

void run_waves(const Job& job, Work& work, const Stages& stages, const Team& team) {
  for (size_t first = 0; first < work.groups.size();) {
    Group* wave = &work.groups[first];
    int count = 0;
    for (int pairs = 0; first < work.groups.size() && pairs + wave[count].count <= kWavePairs; ++first, ++count) {
      wave[count].first = pairs;
      pairs += wave[count].count;
    }
    if (job.copies) team.parallel_for(count, [&](int group) { stages.copy_rows(job, wave[group]); });
    // Enough tasks to even the threads out, and no more: a task's first panel may arrive without prefetch.
    const int panels = job.up.panels, runs = std::min(panels, (6 * team.threads + count - 1) / count);
    team.parallel_for(count * runs, [&](int task) {
      const int run = task % runs, next = std::min(task + team.threads, count * runs - 1);
      const int64_t then = int64_t{wave[next / runs].slot} * panels + panels * (next % runs) / runs;
      stages.gate_and_up(job, wave[task / runs], panels * run / runs, panels * (run + 1) / runs, then);
    });
    team.parallel_for(job.down.panels, [&](int panel) {
      const int next = std::min(panel + team.threads, job.down.panels - 1);
      stages.down(job, wave, count, panel, int64_t{wave[0].slot} * job.down.panels + next);
    });
  }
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

void compute(Job job, const Part* parts, int count, Routes routes, const Stages& stages, Team team) {
  const auto take_weights = [&](const Part& part) { job.gate = part.gate, job.up = part.up, job.down = part.down; };
  std::vector<char> is_routed(job.rows);
  std::vector<Work> works;
  int64_t pairs = 0;
  for (int part = 0; part < count; ++part) pairs += works.emplace_back(sort_pairs(routes, parts[part], is_routed)).pairs.size();
  std::vector<int> rows;
  for (int row = 0; row < job.rows; ++row)
    if (is_routed[row]) rows.push_back(row);
  if (static_cast<int>(rows.size()) < job.rows) std::memset(job.y, 0, int64_t{job.rows} * job.hidden * (job.bfloat16 ? 2 : 4));

  take_weights(parts[0]);
  if (3 * pairs * job.up.inputs * job.down.inputs < kSmallWork) team.threads = 1;
  job.form = quickest_form(job, stages);
  attach_scratch(job, pairs);
  for_each_row(job, rows, team, stages.load_row);
  for (int part = 0; part < count; ++part) {
    take_weights(parts[part]);
    run_waves(job, works[part], stages, team);
  }
  for_each_row(job, rows, team, stages.store_row);
}

}  // namespace moe
