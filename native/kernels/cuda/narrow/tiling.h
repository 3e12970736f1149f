// The shapes of a sweep's blocks.
#pragma once

#include "core/base/tuning.h"

namespace flashloss::cuda::narrow {

constexpr int kThreads = 256, kBlockRows = kThreads / 2;
constexpr int kMostColumns = 128;  // a multiple of every tiling's
constexpr int kNoteBytes = 16;     // which may come with each column
constexpr int kSwizzleBytes = 8 * kLineBytes;

struct Tiling {
  int columns;  // of a tile
  int stages;   // tiles in shared memory
  int blocks;   // on a multiprocessor, which sets each thread's registers
  bool lags;
  int staggers;  // whether one warpgroup multiplies while the other takes its exponentials

  constexpr int shared_bytes(int width) const {
    return kSwizzleBytes + kBlockRows * width * 2 + stages * columns * (width * 2 + kNoteBytes);
  }
};

constexpr Tiling tiling_for(int width, bool by_warpgroups) {
  if (!by_warpgroups) {
    return width == 64    ? Tiling{64, 3, 2, false, false}
           : width == 128 ? Tiling{64, 3, 1, false, false}
                          : Tiling{32, 2, 1, false, false};
  }
  return width == 64    ? Tiling{64, 4, 2, true, 0}
         : width == 128 ? Tiling{128, 4, 1, true, 1}
                        : Tiling{64, 4, 1, true, 1};
}

// The least that a block may have, which is on compute capabilities 8.6, 8.9 and 12.0.
static_assert(tiling_for(256, false).shared_bytes(256) <= 99 << 10);

}  // namespace flashloss::cuda::narrow
