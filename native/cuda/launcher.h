// What a launch needs from ATen: the current stream, and scratch memory that is ordered on it.
#pragma once

#include <c10/core/Allocator.h>

#include "cuda/kernels/launch.h"

namespace flashloss::cuda {

// Lives for one call on the current device.
class Launcher {
 public:
  explicit Launcher(bool sums_over_grid);

  // Runs one of the launch_* functions, and raises if it failed.
  template <class Function, class... Arguments>
  void operator()(Function launch, const Arguments&... arguments) const {
    launch(launch_, arguments...);
    check();
  }

  const Launch& launch() const { return launch_; }
  bool has_clusters() const { return has_clusters_; }
  static void check();
  static c10::DataPtr allocate(size_t bytes);

 private:
  Launch launch_;
  bool has_clusters_;
  c10::DataPtr scratch_;
};

}  // namespace flashloss::cuda
