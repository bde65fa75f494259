#define MOE_LANES 8
#define MOE_AVX2
#include "stages.h"

const moe::Stages moe::kAvx2 = moe::kStages;
