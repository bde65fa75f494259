// 128-bit vectors, which every 64-bit x86 and Arm CPU has.
#define MOE_LANES 4
#include "stages.h"

const moe::Stages moe::kPortable = moe::kStages;
