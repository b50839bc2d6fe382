// Waiting without sleeping, for events that are microseconds away.
#pragma once

#include <chrono>
#include <thread>

namespace skv {

using Clock = std::chrono::steady_clock;

// Polls until `ready` holds or `limit` has passed, and says which. It offers the core to others as it goes,
// since the thread that it waits for may need that very core.
template <class Ready>
bool spin_until(Ready ready, Clock::duration limit) {
  constexpr int kPollsPerYield = 128;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < limit; std::this_thread::yield()) {
    for (int i = 0; i < kPollsPerYield; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  }
  return ready();
}

}  // namespace skv
