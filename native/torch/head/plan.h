// The plan of a call: which schedule, GEMM back end and loss serve it, and with what sizes.
#pragma once

#include "head/library_gemm.h"
#include "head/loss.h"

namespace flashloss::head {

// A back end makes the logits. Its Gemm fills a chunk's matrix and, unless the chunk's summaries
// are known, the logits of its picks.
using Gemm = std::function<void(Chunk&)>;
struct Backend {
  const char* name;
  // Whether it fills in cross entropy's summaries too, and can do without a matrix.
  bool summarizes;
  Gemm (*prepare)(const Plan& plan, const Linear& linear);  // which both outlive the result
};
extern const Backend kLibraryGemm, kHopperGemm;

// One visit to all the logits. It fills what the memory has room for and does not know yet.
struct Pass {
  const Memory& memory;
  std::optional<Upstream> upstream;  // with these, it sums the gradients too
  bool is_final = false;             // whether they are the real ones, which nothing will scale
  bool knows_summaries = false, knows_matrix = false;
  bool may_overwrite = false;  // the known matrix
  Tensor weight_sum;           // of earlier calls, to which a final pass of one chunk adds
};

// A schedule cuts a pass into parts.
struct Schedule {
  const char* name;
  Sums (*run)(const Plan& plan, Pass pass);
};
extern const Schedule kChunksOfTokens, kSweepOverClasses;

// Fewer tokens leave the weight gradient's GEMM bound by reading and writing its float32 sum.
inline constexpr int64_t kChunkTokens = 4096;

// What a forward does to spare its backward the first GEMM.
enum class Work : int64_t {
  kNothing,
  kKeepMatrix,      // keeps the logits, or their exponentials
  kSumForLoss,      // all three GEMMs, as if each loss had the upstream gradient 1
  kSumForLogprob,   // likewise for each log-probability
  kSumOverSoftmax,  // for a frozen head: each token's mean of the weight's rows, but for its picks
  kNarrowSum,       // the like for any head on the narrow kernels, which then need no guess
};

// What that work assumes of the upstream gradients, and the backward has to check.
enum class Guess : int64_t {
  kNone,
  kUniform,  // every token gets one value, through one output
  kNoEntropy,
};

// What a back end leaves in the matrix. The gradient still lacks the picks' entries.
enum class Contents { kLogits, kExponentials, kGradient };

struct Plan {
  const Head& head;
  Needs needed;
  std::unique_ptr<Loss> loss;
  const Schedule* schedule = &kChunksOfTokens;
  const Backend* backend = &kLibraryGemm;
  Contents contents = Contents::kLogits;
  bool scales_by_summaries = false;  // whether they give a learned scale's gradient
  at::ScalarType matrix_dtype;
  at::ScalarType summary_dtype;  // the type of logits whose arithmetic the summaries have
  bool tracks_stats = false;     // in the summaries, which a backward may need beyond the outputs
  bool uses_summaries = false;   // whether a backward takes the forward's, though not its matrix
  int64_t logit_bytes = 0;       // what a part holds for each
  int64_t chunk_tokens = 0;      // at most; 0 for a weight of symbolic size
  int64_t slab_tokens = 0, slab_bytes = 0;  // at most, in a sweep
  Work work = Work::kNothing;  // unless the last backward has shown the guess to be wrong
  Guess guess = Guess::kNone;

  bool has_exponentials() const { return contents == Contents::kExponentials; }
  // Whether smoothing's part of the gradient stays out of the matrix, as a term of rank one.
  bool smooths_apart() const {
    return has_exponentials() && head.problem.options.label_smoothing != 0;
  }

  // The call's chunk_size, or else chunks up to `most` that are as equal as whole tiles allow.
  int64_t even_chunk(int64_t tokens, int64_t most) const;

  // The matrix for that many tokens, and any shifts of its exponentials. If it smooths apart, the
  // matrix has a spare row.
  std::pair<Tensor, Tensor> new_rows(const c10::SymInt& tokens) const;
};

struct Occasion {
  c10::SymInt tokens;        // the selected ones
  std::optional<Work> work;  // unless the plan is to choose it
  bool eager = true, may_work_early = true;
  bool needs_logits = false;   // for a gradient that exponentials cannot give
  bool has_summaries = false;  // in a backward that computes the logits again
};

// It adds no guard on a symbolic size. The back end depends on the head alone, so that a forward
// and its backward see the same logits.
Plan plan_call(const Head& head, const Needs& needed, const Occasion& occasion);

// Whether stored exponentials may serve smoothing and the entropy's gradient too.
bool may_correct_exponentials(const Head& head);
// Whether they serve this call's smoothing, if it has any.
bool smooths_exponentials(const Head& head);

// The call's own choice, or else the setting.
bool wants_low_memory(const Head& head);

// For Head::has_own_gemm, since beneath a tracer the tensors have no device.
bool may_use_own_gemm(const Head& head);

}  // namespace flashloss::head
