// Whole blocks to and from their stored bytes, and their sketch, on the device.
#pragma once

#include "base/layout.h"
#include "cuda/tensor.h"

namespace skv::cuda {

// `image` holds the blocks one after another, as the host store does.
void encode_blocks(Stream stream, const Layout& layout, const Tensor& k, const Tensor& v, int blocks, uint8_t* image);
void decode_blocks(Stream stream, const Layout& layout, const uint8_t* image, int blocks, const Tensor& k,
                   const Tensor& v);

// Makes the blocks' rows hot (cuda/hot.cuh). They start at position `first` of a sequence of `length` tokens. All that
// are preloaded together must lie within as many consecutive positions as a KV head has hot rows.
void preload_blocks(Stream stream, const Layout& layout, const uint8_t* image, int blocks, int first, int length,
                    int32_t* hot, int sets);

// Clears the flags of those among a sequence's first blocks that are not wholly hot.
void find_hot_blocks(Stream stream, const Layout& layout, int32_t* hot, int sets, int blocks, uint8_t* flags);
// Fills in the hot rows of an image that starts at position `first`.
void copy_hot_blocks(Stream stream, const Layout& layout, int32_t* hot, int sets, int first, int blocks,
                     uint8_t* image);

// `k` starts where tile `first` of the sequence does. `sketch` is the sequence's [tiles][kv_heads][bytes].
void sketch_tiles(Stream stream, const Layout& layout, const Tensor& k, int first, int count, uint8_t* sketch);

}  // namespace skv::cuda
