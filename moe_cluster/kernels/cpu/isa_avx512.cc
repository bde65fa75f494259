// Skylake.
#define MOE_LANES 16
#define MOE_AVX512
#include "stages.h"

const moe::Stages moe::kAvx512 = moe::kStages;
