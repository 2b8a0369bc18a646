// One rank's k best columns for a token, best first, in words of 64 bits: k indices, then k values,
// the log-sum-exp of all its columns, and a spare word.
#pragma once
#include "core/keys.cuh"
#include "core/row_reducer.cuh"

namespace commkit {

constexpr i64 kNoIndex = ~0ull >> 1;  // of a missing column, so that it loses each tie

DEVICE float negative_infinity() { return as_float(0xFF800000); }
DEVICE bool is_finite(float x) { return x - x == 0; }

struct Candidates {
  i64* indices;
  double *values, *lse;

  DEVICE Candidates(i64* table, u64 row, u32 k)
      : indices(table + row * (2 * k + 2)),
        values(reinterpret_cast<double*>(indices + k)),
        lse(values + k) {}
};

}  // namespace commkit
