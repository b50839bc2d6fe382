// The CPU's gather of the rows that the GPU has selected and does not hold among its hot rows.
#pragma once

#include "attention/batch.h"
#include "base/mailbox.h"
#include "runtime/spin.h"
#include "runtime/team.h"

namespace skv {

// Waits for the GPU to post its misses, and copies those rows to the staging buffer, earliest gather chunks first.
void gather_misses(Team& team, const Batch& batch, int layer, Doorbell& doorbell, Clock::duration timeout);

}  // namespace skv
