#include "runtime/doorbell.h"

#include "base/errors.h"

namespace skv {
namespace {

template <class Ready>
void await(Team& team, Bell& bell, Clock::duration patience, Ready ready) {
  const std::atomic_ref expired(bell.expired);
  team.stay_awake(true);
  const bool came = spin_until([&] { return ready() || expired.load(); }, patience);
  team.stay_awake(false);
  if (expired.load()) fail<RuntimeError>("the GPU stopped waiting for the CPU's part of a decode step");
  if (came) return;
  expired.store(1);
  fail<RuntimeError>("the GPU did not reach a decode step's attention in time");
}

}  // namespace

bool has_ordered(Bell& bell) { return static_cast<uint32_t>(std::atomic_ref(bell.order).load()) == bell.rung; }

int latest_order(Bell& bell) { return static_cast<int>(std::atomic_ref(bell.order).load() >> 32); }

int await_order(Team& team, Bell& bell, Clock::duration patience) {
  await(team, bell, patience, [&] { return has_ordered(bell); });
  return latest_order(bell);
}

void answer(Team& team, Bell& bell, Clock::duration patience, const Work& work) {
  await(team, bell, patience, [&] { return std::atomic_ref(bell.rung).load() != bell.answered; });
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
