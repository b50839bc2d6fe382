// A model's own layers on the CPU, in float32: products with packed weights, and the glue between them.
#pragma once

#include "base/delta_rule.h"
#include "base/glue.h"
#include "kernels/kernels.h"
#include "runtime/team.h"

namespace skv {

// out[tokens][rows] = x[tokens][columns] times the matrix, transposed.
void multiply(Team& team, const Matrix& matrix, const float* x, int tokens, float* out);

// Convert between a matrix and floats [rows][columns]. Only a format that the KV cache has too can be packed: `encoder`
// is that one.
void pack(Team& team, const float* values, Format encoder, const Matrix& matrix);
void unpack(Team& team, const Matrix& matrix, float* values);

void rms_norm(Team& team, const NormArguments& norm);
void rotary(Team& team, const RotaryArguments& rope);
void delta_rule(Team& team, const DeltaRuleArguments& arguments);

}  // namespace skv
