#include "attention/batch.h"

#include "base/errors.h"

namespace skv {

int Batch::locate(int b, int layer, int more) const {
  Sequence& sequence = *sequences[b];
  const int stored = sequence.layers[layer].length;
  const int64_t past = lengths ? lengths.at<int32_t>(b) : length >= 0 ? length : stored;
  if (past < 0) fail<ValueError>(length_name, " is ", past, ", and must not be negative");
  if (past + more > max_length) {
    fail<ValueError>("the sequence would reach ", past + more, " tokens, and max_seq_len is ", max_length);
  }
  if (!trusted && past > stored) {
    fail<ValueError>(length_name, " is ", past, ", and layer ", layer, " has stored only ", stored, " tokens");
  }
  if (table) sequence.set_table(table[b], past + more);
  return static_cast<int>(past);
}

Sequence& Batch::seek(int b, int layer) const {
  const int past = locate(b, layer, 0);
  Sequence& sequence = *sequences[b];
  sequence.rewind(layer, past);
  sequence.layers[layer].length = past;
  return sequence;
}

}  // namespace skv
