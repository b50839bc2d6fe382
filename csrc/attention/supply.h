// Gathering the rows that the GPU has chosen and does not hold.
#pragma once

#include "attention/batch.h"
#include "base/mailbox.h"
#include "runtime/spin.h"
#include "runtime/team.h"

namespace skv {

// Waits for the GPU's order, and fills the dock with the rows that it lists, earliest crates first.
void supply(Team& team, const Batch& batch, int layer, Bell& bell, Clock::duration patience);

}  // namespace skv
