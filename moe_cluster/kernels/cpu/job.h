// What the scheduler (experts.cc) hands to the arithmetic (stages.h).
//
// Plain data only. The arithmetic is compiled once per instruction set, and an inline library function shared with
// it could be linked in its AVX-512 form and then run on a CPU without.
#pragma once

#include <cstdint>

namespace moe {

constexpr int kPanel = 64;       // outputs per panel of packed weights
constexpr int kGroupRows = 192;  // rows that meet a panel together: their sums and inputs stay in L2
constexpr int kRouterRows = 4;   // that share a pass over the router's weights

// In the order of native.py's tables.
enum class Element : int32_t { kFloat32, kFloat16, kBfloat16, kFp8, kInt8, kMxfp4, kInt4, kNvfp4 };
enum class Scale : int32_t { kFloat32, kFloat16, kBfloat16, kE4m3, kE8m0 };
enum class Activation : int32_t { kSilu, kGelu, kGeluTanh, kSwigluOai, kRelu2, kClampSilu, kSiluClamp, kSoftcap };

struct Projection {
  Element element;
  Scale scale;
  int block;              // inputs per scale; all of them for per-channel scales
  int inputs, panels;     // both padded to whole panels
  int64_t panel_bytes, panel_scale_bytes;
  const uint8_t* values;  // [slots][panels][inputs / g][kPanel][g], where g inputs fill 32 bits, or 1 (see formats.h)
  const uint8_t* scales;  // [slots][panels][blocks][kPanel], or null
  const float* bias;      // [slots][panels][kPanel], or null
  const int8_t* zero_points;  // as the scales, or null
  const float* factors;       // as the bias, or null
  const int32_t* order;       // [slots][inputs]: the input that each stored column multiplies; or null
};

struct Pair {
  int32_t row;
  float gate;
};

// Pairs of one slot. Their activations start at row `first` of the scratch.
struct Group {
  int slot, count, first;
  const Pair* pairs;
};

// How rows and activations lie in the scratch, and so which instructions multiply them.
enum class Form : int32_t {
  kFloats,
  kPairs,   // bfloat16
  kShorts,  // bfloat16 values as 16-bit integers, in blocks: see integers.h
  kBytes,   // rounded to 8-bit integers, in blocks
};

static constexpr bool is_integer(Form form) { return form >= Form::kShorts; }

struct Job {
  Projection gate, up, down;  // an expert without a gate has null for its values
  Activation activation;
  float alpha, limit;
  bool gates_on_input, bfloat16;
  bool integers;  // The caller allows rounding to int8.
  int rows, hidden;
  const void* x;  // [rows][hidden]
  void* y;
  // The scheduler fills in the rest.
  Form form;
  float *inputs, *activations, *sums;  // [rows][input_stride], [pairs][activation_stride], [panels][rows][kPanel]
  float* copies;                       // [pairs][gate and up][input_stride], if those two cannot share a row; or null
  int64_t input_stride, activation_stride;
};

struct Stages {
  bool has_pairs, has_shorts;  // whether those forms are quicker than floats here
  void (*load_row)(const Job&, int row);
  void (*copy_rows)(const Job&, const Group&);
  // `then` is the panel, counted over all slots, that this thread will probably want next.
  void (*gate_and_up)(const Job&, const Group&, int first_panel, int end_panel, int64_t then);
  void (*down)(const Job&, const Group* groups, int count, int panel, int64_t then);
  void (*store_row)(const Job&, int row);
  // Adds x[rows][hidden] * weight[hidden][outputs] to `out`.
  void (*project)(const float* x, int rows, int hidden, const float* weight, int outputs, float* out);
};

extern const Stages kPortable, kNeonDot, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAvx512Emulated;

}  // namespace moe
