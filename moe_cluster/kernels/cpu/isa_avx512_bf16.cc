// Sapphire Rapids, Zen 4 and later.
#define MOE_LANES 16
#define MOE_AVX512
#define MOE_DOT
#define MOE_PAIRS
#include "stages.h"

const moe::Stages moe::kAvx512Bf16 = moe::kStages;
