// Arm with `sdot`: Graviton 2, Axion, Apple's chips and later.
#define MOE_LANES 4
#define MOE_NEON
#define MOE_DOT
#include "stages.h"

const moe::Stages moe::kNeonDot = moe::kStages;
