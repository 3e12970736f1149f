#include "cuda/losses/cross_entropy_slice.cuh"
#include "cuda/rows/on_chip.cuh"

namespace flashloss::cuda {

bool launch_on_chip(const Launch& launch, const CrossEntropyCall& call, RowCut cut,
                    int class_bytes) {
  bool fits = true;
  visit_variant(call, [&]<class Slice>(core::Type<Slice>) {
    fits = rows::launch_on_chip<Slice>(launch, call, cut, class_bytes);
  });
  return fits;
}

}  // namespace flashloss::cuda
