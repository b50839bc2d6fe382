// The CPU's side of the doorbell: a flag in mapped memory, polled only while a request is due.
#pragma once

#include "base/mailbox.h"
#include "runtime/pool.h"
#include "runtime/spin.h"

namespace skv {

// Waits for the GPU to ring, runs `work`, and answers, also when `work` throws. Throws RuntimeError if no ring
// comes within `timeout`, or if the GPU has stopped waiting.
void answer_doorbell(Team& team, Doorbell& doorbell, Clock::duration timeout, const Work& work);

// Waits, inside that work, for the GPU to post this step's misses, and returns how many there are.
int await_misses(Team& team, Doorbell& doorbell, Clock::duration timeout);

// Whether this step's misses have been posted. It does not wait.
bool misses_posted(Doorbell& doorbell);
// The number of misses posted last, which may be the previous step's.
int latest_miss_count(Doorbell& doorbell);

}  // namespace skv
