// Residual add and RMSNorm.
#pragma once

namespace commkit {
constexpr bool kSandwich = false;
}

#include "epilogue/residual_norm.cuh"
