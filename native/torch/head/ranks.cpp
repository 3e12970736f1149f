#include "head/ranks.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace flashloss::ops {
namespace {

at::Tensor call_collective(const char* name, torch::jit::Stack stack) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.schema().checkAndNormalizeInputs(stack);  // adds the defaults, which differ between releases
  op.callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace

void merge_over_ranks(const Head& head, const StepKind& kind, Chunk& chunk) {
  // An all-gather, as a sum of integers and zeros, which every backend has on every device.
  const at::Tensor& own = chunk.shard.summaries;
  at::Tensor all = own.new_zeros({head.ranks.world_size, own.size(0), own.size(1)});
  all[head.ranks.rank].copy_(own);
  all = call_collective("_c10d_functional::all_reduce_", {all, "sum", head.ranks.group_name});
  chunk.shard.summaries = call_collective("_c10d_functional::wait_tensor", {all});

  chunk.problem.input = absent_logits(all.size(1), head.problem.linear_weight.size(0),
                                      own.options().dtype(kind.summary_dtype));
  chunk.shard.summaries = run_cross_entropy(chunk.problem,
                                            {.stats = chunk.tracks_stats,
                                             .summaries = true,
                                             .targets_checked = true,
                                             .first_row = chunk.first_row},
                                            chunk.shard)
                              .summaries;
}

}  // namespace flashloss::ops
