// The AVX-512 build's tiles and bfloat16 scratch on portable operations, so that any CPU can test them. Slow.
#define MOE_LANES 16
#include "stages.h"

const moe::Stages moe::kAvx512Emulated = moe::kStages;
