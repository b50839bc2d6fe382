// Random tensors for the tests.
#pragma once

#include <random>
#include <vector>

#include "base/view.h"

namespace skv {

// Random floats in an allocation of exactly their size.
struct Floats {
  Floats(std::mt19937& random, std::vector<int64_t> shape) {
    int64_t size = 1;
    for (size_t axis = shape.size(); axis-- > 0; size *= shape[axis]) {
      view.shape[axis] = shape[axis];
      view.stride[axis] = 4 * size;
    }
    values.resize(size);
    for (float& x : values) x = static_cast<float>(random() % 2048) / 1024 - 1;
    view.data = reinterpret_cast<uint8_t*>(values.data());
  }

  std::vector<float> values;
  View view;
};

}  // namespace skv
