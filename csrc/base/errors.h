// The errors that the core throws. The bindings map each to the Python exception of the same name.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace skv {

// An argument has a bad value.
struct ValueError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The cache cannot get the memory that it needs.
struct MemoryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using RuntimeError = std::runtime_error;

template <class Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace skv
