// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

namespace skv {

// Those that this build has and this CPU runs, from the most portable to the fastest.
// AMX counts only if the system allows it, which `ask_for_amx` finds out. Tests pass their own.
bool request_amx();
std::vector<std::string> available_isas(bool (*ask_for_amx)() = request_amx);

// Throws ValueError for one that is not available.
void use_isa(const std::string& name);

}  // namespace skv
