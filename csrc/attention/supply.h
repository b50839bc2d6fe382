// Gathering the rows that the GPU has chosen and does not hold.
#pragma once

#include "attention/batch.h"
#include "base/mailbox.h"
#include "runtime/team.h"

namespace skv {

// Fills the dock with its first `count` wanted rows, earliest crate first.
void supply(Team& team, const Batch& batch, int layer, const Dock& dock, int count);

}  // namespace skv
