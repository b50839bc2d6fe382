// Compiled once per instruction set, with SKV_SIMD_HEADER naming its vector layer.
#include "kernels/attend.h"
#include "kernels/multiply.h"
#include "kernels/multiply_bytes.h"
#include "kernels/panel.h"
#include "kernels/read.h"
#include "kernels/scan.h"
#include "kernels/vector_products.h"
#include "kernels/weights.h"

#define SKV_QUOTE(name) #name
#define SKV_NAME(name) SKV_QUOTE(name)

namespace skv::SKV_ISA {

extern const Kernels kKernels;
const Kernels kKernels{SKV_NAME(SKV_ISA),
                       encode,
                       decode,
                       largest,
                       rotate,
                       score<VectorProducts>,
                       attend<VectorProducts>,
                       log_sum_exp,
                       add_weights,
                       count,
                       collect,
                       collect_values,
                       read,
                       scan,
                       weigh,
                       unpack,
                       multiply,
                       round_token,
                       multiply_bytes,
                       kPanelWidth,
                       multiply_panel,
                       attend_panel,
                       add_squares};

}  // namespace skv::SKV_ISA
