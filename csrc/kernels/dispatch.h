// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

namespace skv {

// Those that this build has and this CPU runs, from the most portable to the fastest.
std::vector<std::string> available_isas();

// Throws ValueError for one that is not available.
void use_isa(const std::string& name);

}  // namespace skv
