// The tables in a launch's arguments.
#pragma once

#include "memory.cuh"

// Tables in the arguments are copied to shared memory, since each access would otherwise
// be a cache miss. They can be read once the block has synchronised.
class Tables {
  const char* start;

 public:
  template <u32 INLINE_BYTES>
  INLINE explicit Tables(const Program<INLINE_BYTES>& program) {
    alignas(16) __shared__ u64 copy[INLINE_BYTES / 8];
    const char* source = program.uploaded ? program.uploaded : program.bytes;
    u32 words = program.length <= INLINE_BYTES ? u32(program.length) / 8 : 0;
#pragma unroll 4
    for (u32 word = threadIdx.x; word < words; word += blockDim.x) copy[word] = reinterpret_cast<const u64*>(source)[word];
    start = words ? reinterpret_cast<const char*>(copy) : source;
  }

  template <class Item>
  INLINE const Item* at(u32 offset) const {
    return reinterpret_cast<const Item*>(start + offset);
  }
};
