// The CPU's side of the doorbell: a flag in mapped memory, polled only while a request is due.
#pragma once

#include "base/mailbox.h"
#include "runtime/pool.h"
#include "runtime/spin.h"

namespace skv {

// Waits for the GPU to ring, runs `work`, and answers, also when `work` throws. Throws RuntimeError if no ring
// comes within `patience`, or if the GPU has stopped waiting.
void answer(Team& team, Bell& bell, Clock::duration patience, const Work& work);

// For that work: waits for the order that follows the ring, and returns how many rows it lists.
int await_order(Team& team, Bell& bell, Clock::duration patience);

// Without waiting: whether that order has come, and the rows in it, or else in the one before.
bool has_ordered(Bell& bell);
int latest_order(Bell& bell);

}  // namespace skv
