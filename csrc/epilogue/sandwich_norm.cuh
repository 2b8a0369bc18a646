// Gemma's sandwich: RMSNorm, residual add and RMSNorm.
#pragma once

namespace commkit {
constexpr bool kSandwich = true;
}

#include "epilogue/residual_norm.cuh"
