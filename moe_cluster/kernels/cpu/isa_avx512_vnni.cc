// Cascade Lake and Ice Lake.
#define MOE_LANES 16
#define MOE_AVX512
#define MOE_DOT
#include "stages.h"

const moe::Stages moe::kAvx512Vnni = moe::kStages;
