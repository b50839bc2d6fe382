// What the CUDA runtime that is linked into this module says of the machine.
#pragma once

#include <string>

namespace skv::cuda {

// As CUDA counts versions: 1,000 times the major number, and 10 times the minor.
int runtime_version();

// Why the current device cannot run this module's kernels, or nothing if it can.
std::string kernel_problem();

// Whether a display's watchdog ends long kernels on a device.
bool has_watchdog(int device);

}  // namespace skv::cuda
