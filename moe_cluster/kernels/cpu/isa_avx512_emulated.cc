// The AVX-512 build's tiles and bfloat16 scratch on portable operations, so that any CPU can test them. Slow.
#define MOE_LANES 16
#define MOE_DOT
#define MOE_UNROLL  // Unrolled, it would take minutes to compile.
#define MOE_PAIRS
#include "stages.h"

const moe::Stages moe::kAvx512Emulated = moe::kStages;
