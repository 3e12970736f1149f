// The shapes of a sweep's blocks, as measured on an H200.
#pragma once

#include "core/base/tuning.h"

namespace flashloss::cuda::narrow {

constexpr int kMostColumns = 128;  // a multiple of every tiling's
constexpr int kNoteBytes = 16;     // which may come with each column
constexpr int kSwizzleBytes = 8 * kLineBytes, kBarrierBytes = 8;

// A block has two threads for each row that it keeps. This does not depend on the GPU, since the
// host cannot tell which of the build's codes will run.
constexpr int rows_for(int width) { return width == 64 ? 64 : 128; }

struct Tiling {
  int columns;  // of a tile
  int stages;   // tiles in shared memory
  int blocks;   // on a multiprocessor, which sets each thread's registers

  constexpr int shared_bytes(int width) const {
    return kSwizzleBytes + rows_for(width) * width * 2 + (stages + 1) * kBarrierBytes +
           stages * columns * (width * 2 + kNoteBytes);
  }
};

constexpr Tiling tiling_for(int width, bool on_hopper) {
  if (on_hopper) return width == 64 ? Tiling{128, 3, 3} : Tiling{width == 128 ? 128 : 64, 4, 1};
  return width == 64 ? Tiling{64, 3, 4} : width == 128 ? Tiling{64, 3, 1} : Tiling{32, 2, 1};
}

// The least that a block may have, which is on compute capabilities 8.6, 8.9 and 12.0.
static_assert(tiling_for(128, false).shared_bytes(128) <= 99 << 10 &&
              tiling_for(256, false).shared_bytes(256) <= 99 << 10);

}  // namespace flashloss::cuda::narrow
