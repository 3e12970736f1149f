#include <c10/util/ScopeExit.h>

#include <mutex>

#include "core/base/tuning.h"
#include "head/plan.h"

namespace flashloss::head {
namespace {

void multiply(Tensor out, const Tensor& a, const Tensor& b, bool adds) {
  const at::ScalarType dtype = out.scalar_type();
  if (out.numel() == 0 || a.size(1) == 0) {
    if (!adds) out.zero_();
  } else if (!out.is_cuda() && dtype != a.scalar_type() && a.numel() + b.numel() > kWidePiece) {
    // The CPU has to widen the operands, so it halves the longest size until their copies are
    // small.
    const int64_t longest = std::max({a.size(0), a.size(1), b.size(1)});
    for (const int64_t i : {0, 1}) {
      const auto half = [&](const Tensor& x, int64_t dim) { return x.chunk(2, dim)[i]; };
      if (longest == a.size(0)) {
        multiply(half(out, 0), half(a, 0), b, adds);
      } else if (longest == b.size(1)) {
        multiply(half(out, 1), a, half(b, 1), adds);
      } else {
        multiply(out, half(a, 1), half(b, 0), adds || i > 0);
      }
    }
  } else if (!out.is_cuda() || dtype == a.scalar_type()) {
    out.addmm_(a.to(dtype), b.to(dtype), int(adds));
  } else if (a.scalar_type() != at::kHalf) {
    at::addmm_out(out, out, a, b, dtype, int(adds));
  } else {
    // The flag for float16 sums is global, and makes a GEMM with a float32 result raise.
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    at::Context& context = at::globalContext();
    const bool was_set = context.allowFP16AccumulationCuBLAS();
    const auto restore = c10::make_scope_exit([&] {
      if (was_set) context.setAllowFP16AccumulationCuBLAS(true);
    });
    if (was_set) context.setAllowFP16AccumulationCuBLAS(false);
    at::addmm_out(out, out, a, b, at::kFloat, int(adds));
  }
}

Gemm prepare_library_gemm(const Plan&, const Linear& linear) {
  return [linear](Chunk& chunk) {
    const Tensor& logits = chunk.problem.input;
    linear.slab(chunk.first_class, chunk.classes).apply(chunk.hidden, logits);
    if (chunk.shard.summaries.defined()) {
      // A GEMM of another shape may round otherwise, and a confident row needs its exact maximum.
      run_picks(chunk.problem, chunk.shard, {}, {.gradient = logits, .restores_leaders = true});
    } else if (chunk.picks.index.defined()) {
      chunk.picks.logits = gather_picks(logits, chunk.picks.index - chunk.first_class);
    }
  };
}

}  // namespace

const Backend kLibraryGemm{"library", false, prepare_library_gemm};

// An odd vocabulary goes in two parts, a fast one and the last few classes, so the weight is never
// copied.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, int class_dim, bool adds) {
  const int64_t classes = class_dim == kInnerDim ? a.size(1) : out.size(class_dim);
  const int64_t even = classes / kFastSizeStep * kFastSizeStep;
  if (even == classes || even == 0 || !out.is_cuda()) return multiply(out, a, b, adds);
  for (const auto& [begin, end] : {std::pair<int64_t, int64_t>(0, even), {even, classes}}) {
    const auto part = [&](const Tensor& tensor, int64_t dim) {
      const Tensor slice = tensor.slice(dim, begin, end);
      // cuBLAS's kernels for so few classes overflow on offsets beyond 32 bits.
      const bool is_too_spread =
          begin > 0 && tensor.size(1 - dim) * tensor.stride(1 - dim) > INT32_MAX;
      return is_too_spread ? slice.clone(at::MemoryFormat::Contiguous) : slice;
    };
    if (class_dim == 0) {
      multiply(out.slice(0, begin, end), part(a, 0), b, adds);
    } else if (class_dim == 1) {
      const Tensor columns = part(out, 1);
      multiply(columns, a, part(b, 1), adds);
      if (!columns.is_alias_of(out)) out.slice(1, begin, end).copy_(columns);
    } else {
      multiply(out, part(a, 1), b.slice(0, begin, end), adds || begin > 0);
    }
  }
}

void Linear::apply(const Tensor& hidden, Tensor logits) const {
  if (bias.defined() && bias.element_size() > logits.element_size()) {
    const int64_t step = classes_in_a_wide_piece(hidden.size(0));
    for (int64_t first = 0; first < weight.size(0); first += step) {
      const Tensor piece = logits.slice(1, first, first + step);
      const Tensor wide = new_matrix_like(piece, bias.scalar_type());
      slab(first, step).apply(hidden, wide);
      piece.copy_(wide);
    }
  } else if (bias.defined() && logits.is_contiguous() && logits.dtype() == weight.dtype()) {
    at::addmm_out(logits, bias, hidden, weight.t());  // which adds the bias as it goes
  } else {
    if (bias.defined()) logits.copy_(bias);
    multiply_into(logits, hidden, weight.t(), 1, bias.defined());
  }
}

Tensor new_matrix(const c10::SymInt& tokens, const c10::SymInt& classes,
                  const at::TensorOptions& options) {
  constexpr int64_t kStep = kLineBytes / 2;
  const c10::SymInt pitch = (classes + kStep - 1) / kStep * kStep;
  // The last row gets its padding too.
  const Tensor whole = at::empty_symint({tokens, pitch}, options);
  return whole.as_strided_symint({tokens, classes}, {pitch, 1});
}

}  // namespace flashloss::head
