#include "runtime/doorbell.h"

#include "base/errors.h"

namespace skv {

bool ringing(Bell& bell) {
  return std::atomic_ref(bell.rung).load(std::memory_order_acquire) !=
         std::atomic_ref(bell.answered).load(std::memory_order_relaxed);
}

void answer(Team& team, Bell& bell, Clock::duration patience, const Work& work) {
  const std::atomic_ref expired(bell.expired);
  team.stay_awake(true);
  const bool rung = spin_until([&] { return ringing(bell) || expired.load(); }, patience);
  team.stay_awake(false);
  if (expired.load()) fail<RuntimeError>("the GPU stopped waiting for the CPU's part of a decode step");
  if (!rung) {
    expired.store(1);
    fail<RuntimeError>("the GPU did not reach a decode step's attention in time");
  }
  const uint32_t ticket = std::atomic_ref(bell.rung).load();
  const auto reply = [&](bool failed) {
    std::atomic_ref(bell.failed).store(failed, std::memory_order_relaxed);
    std::atomic_ref(bell.answered).store(ticket, std::memory_order_release);
  };
  try {
    work(team);
  } catch (...) {
    reply(true);
    throw;
  }
  reply(false);
}

}  // namespace skv
