// A callback that the CPU module makes and the CUDA module puts on a stream. The two share no other code at
// run time, so that the first loads without the second.
#pragma once

namespace skv {

// A callback and its destructor, as plain function pointers.
struct HostCall {
  void (*call)(HostCall*);     // any number of times, on one of CUDA's threads
  void (*release)(HostCall*);  // once, after the last call
};

}  // namespace skv
