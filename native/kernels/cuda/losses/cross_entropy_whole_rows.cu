#include "cuda/losses/cross_entropy_slice.cuh"
#include "cuda/rows/whole_rows.cuh"

namespace flashloss::cuda {

void launch_whole_rows(const Launch& launch, const CrossEntropyCall& call, TeamShape team) {
  visit_variant(call, [&]<class Slice>(core::Type<Slice>) {
    rows::launch_whole_rows<Slice>(launch, call, team);
  });
}

}  // namespace flashloss::cuda
