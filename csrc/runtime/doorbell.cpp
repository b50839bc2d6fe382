#include "runtime/doorbell.h"

#include "base/errors.h"

namespace skv {
namespace {

template <class Ready>
void await(Team& team, Doorbell& doorbell, Clock::duration timeout, Ready ready) {
  const std::atomic_ref expired(doorbell.expired);
  team.stay_awake(true);
  const bool came = spin_until([&] { return ready() || expired.load(); }, timeout);
  team.stay_awake(false);
  if (expired.load()) fail<RuntimeError>("the GPU stopped waiting for the CPU's part of a decode step");
  if (came) return;
  expired.store(1);
  fail<RuntimeError>("the GPU did not reach a decode step's attention in time");
}

}  // namespace

bool misses_posted(Doorbell& doorbell) {
  return static_cast<uint32_t>(std::atomic_ref(doorbell.posted).load()) == doorbell.rung;
}

int latest_miss_count(Doorbell& doorbell) { return static_cast<int>(std::atomic_ref(doorbell.posted).load() >> 32); }

int await_misses(Team& team, Doorbell& doorbell, Clock::duration timeout) {
  await(team, doorbell, timeout, [&] { return misses_posted(doorbell); });
  return latest_miss_count(doorbell);
}

void answer_doorbell(Team& team, Doorbell& doorbell, Clock::duration timeout, const Work& work) {
  await(team, doorbell, timeout, [&] { return std::atomic_ref(doorbell.rung).load() != doorbell.answered; });
  const uint32_t ticket = std::atomic_ref(doorbell.rung).load();
  const auto reply = [&](bool failed) {
    std::atomic_ref(doorbell.failed).store(failed, std::memory_order_relaxed);
    std::atomic_ref(doorbell.answered).store(ticket, std::memory_order_release);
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
