#include "ops/linear_cross_entropy.h"

#include <ATen/ATen.h>

#include "core/scale.h"
#include "generated/DeviceKernels.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

// Fewer tokens leave the weight gradient's GEMM bound by reading and writing its float32 sum.
constexpr int64_t kChunkTokens = 4096;
constexpr int64_t kSmallestChunkBytes = 256 << 20, kLargestChunkBytes = 1 << 30;
constexpr int64_t kGemmTile = 128;

// cuBLAS is several times slower unless every size is a multiple of 8. An odd vocabulary gets
// classes with zero weights, which the loss never sees and whose logits stay 0 as their gradient.
int64_t padded_classes(int64_t classes) { return core::divide_up(classes, 8) * 8; }

Tensor padded(const Tensor& parameter, at::ScalarType dtype) {
  const int64_t classes = parameter.defined() ? parameter.size(0) : 0;
  if (padded_classes(classes) == classes)
    return parameter.defined() ? parameter.to(dtype) : parameter;
  at::DimVector shape(parameter.sizes());
  shape[0] = padded_classes(classes);
  const Tensor result = at::empty(shape, parameter.options().dtype(dtype));
  result.slice(0, 0, classes).copy_(parameter);
  result.slice(0, classes).zero_();
  return result;
}

int64_t default_chunk_size(int64_t tokens, int64_t row_bytes) {
  const int64_t fitting =
      std::clamp(kChunkTokens, kSmallestChunkBytes / row_bytes, kLargestChunkBytes / row_bytes);
  const int64_t largest = std::max<int64_t>(fitting / kGemmTile, 1) * kGemmTile;
  const int64_t chunks = std::max<int64_t>(core::divide_up(tokens, largest), 1);
  return std::max<int64_t>(core::divide_up(tokens, chunks * kGemmTile), 1) * kGemmTile;
}

// out = beta * out + a @ b, where `out` may be wider than the operands.
void multiply_into(Tensor out, const Tensor& a, const Tensor& b, int beta) {
  const at::ScalarType dtype = out.scalar_type();
  if (out.is_cuda() && dtype != a.scalar_type()) {
    at::addmm_out(out, out, a, b, dtype, beta);
  } else {
    out.addmm_(a.to(dtype), b.to(dtype), beta);
  }
}

// A power of two that brings the logits' gradient to the top of float16's narrow range.
Tensor half_gradient_scale(const LinearProblem& problem, const CrossEntropyUpstream& upstream) {
  constexpr double kAim = 4096, kLargeLse = 64, kLargeSurprise = 16;
  const LossOptions& options = problem.options;
  const at::TensorOptions wide = problem.input.options().dtype(at::kDouble);
  if (problem.target.numel() == 0) return at::ones({}, wide);
  const auto size_of = [&](const Tensor& tensor, double absent) {
    return tensor.defined() ? on_device(tensor, wide.device()).to(at::kDouble).abs()
                            : at::full({}, absent, wide);
  };
  // Token by token, since a huge weight on an ignored token or an unused class must not count.
  const Tensor target = problem.target.to(at::kLong);
  Tensor class_weight = size_of(problem.weight, 1);
  if (problem.weight.defined()) {
    class_weight = class_weight.take(target.clamp(0, class_weight.size(0) - 1)) +
                   class_weight.mean() * options.label_smoothing;
  }
  const Tensor per_token = size_of(upstream.grad_loss, 0) * size_of(options.sample_weight, 1) *
                               (class_weight + 2 * kLargeLse * options.z_loss) +
                           size_of(upstream.grad_logprob, 0) + size_of(upstream.grad_lse, 0) +
                           kLargeSurprise * size_of(upstream.grad_entropy, 0);
  const Tensor bound = at::where(target != options.ignore_index, per_token, 0).max() *
                       std::abs(options.logit_scale / options.temperature);
  return (kAim / bound).log2().floor().nan_to_num(0, 0, 0).clamp(-100, 100).exp2();
}

// The tokens that are worth a GEMM, numbered apart from the rest.
class KeptTokens {
 public:
  KeptTokens(const LinearProblem& problem, const Shape& samples)
      : samples_(samples), count_(problem.target.numel()) {
    const int64_t ignore_index = problem.options.ignore_index,
                  classes = problem.linear_weight.size(0);
    const Tensor target = problem.target.flatten().to(at::kLong);
    if (!settings::skip_ignored_tokens || capture_id(target.device())) {
      check_target_range(target, ignore_index, classes);
      ignored_ = (target == ignore_index).unsqueeze(1);
      return;
    }
    const int64_t kept = count_kept_targets(target, ignore_index, classes);
    if (kept < count_) indices_ = at::nonzero_static(target != ignore_index, kept).flatten();
    count_ = kept;
  }

  int64_t count() const { return count_; }
  bool are_all() const { return !indices_.defined(); }

  // A chunk's part of a tensor that broadcasts to the samples.
  Tensor values(const Tensor& tensor, c10::Device device, int64_t first, int64_t count) const {
    if (!tensor.defined()) return tensor;
    if (tensor.numel() == 1) return on_device(tensor, device).flatten().expand({count});
    return rows(tensor.expand_symint(samples_).flatten(), first, count);
  }

  Tensor hidden(const Tensor& all, int64_t first, int64_t count) const {
    const Tensor chunk = rows(all, first, count);
    // Garbage in an ignored token would reach the weight gradient as 0 * NaN.
    return ignored_.defined() ? chunk.masked_fill(rows(ignored_, first, count), 0) : chunk;
  }

  void put(const Tensor& all, int64_t first, const Tensor& chunk) const {
    if (are_all()) {
      all.narrow(0, first, chunk.size(0)).copy_(chunk);
    } else {
      all.index_copy_(0, indices_.narrow(0, first, chunk.size(0)), chunk);
    }
  }

 private:
  Tensor rows(const Tensor& all, int64_t first, int64_t count) const {
    return are_all() ? all.narrow(0, first, count)
                     : all.index_select(0, indices_.narrow(0, first, count));
  }

  const Shape& samples_;
  int64_t count_;
  Tensor indices_;  // undefined if every token is kept
  Tensor ignored_;  // defined if the ignored tokens were not counted
};

class ChunkedPass {
 public:
  // `per_token` receives unreduced outputs, and `upstream` is for those.
  ChunkedPass(const LinearProblem& problem, const KeptTokens& tokens,
              const CrossEntropyResult& per_token, const CrossEntropyUpstream& upstream,
              const std::array<Tensor, 3>& sums)
      : problem_(problem),
        tokens_(tokens),
        per_token_(per_token),
        upstream_(upstream),
        sums_(sums),
        hidden_(problem.input.reshape({problem.target.numel(), problem.input.size(-1)})),
        weight_(padded(problem.linear_weight, hidden_.scalar_type())),
        bias_(padded(problem.linear_bias, hidden_.scalar_type())),
        classes_(problem.linear_weight.size(0)) {}

  void run() {
    clear_what_no_chunk_writes();
    const int64_t kept = tokens_.count(), pitch = weight_.size(0);
    const int64_t chunk_size =
        problem_.chunk_size.value_or(default_chunk_size(kept, pitch * hidden_.element_size()));
    const Tensor buffer = hidden_.new_empty({std::min(chunk_size, kept), pitch});
    for (int64_t first = 0; first < kept; first += buffer.size(0)) {
      run_chunk(first, buffer.slice(0, 0, kept - first));
    }
  }

 private:
  static constexpr Tensor CrossEntropyResult::* kOutputs[] = {
      &CrossEntropyResult::loss, &CrossEntropyResult::logprob, &CrossEntropyResult::lse,
      &CrossEntropyResult::entropy, &CrossEntropyResult::argmax};

  void clear_what_no_chunk_writes() const {
    const auto& [sum_input, sum_weight, sum_bias] = sums_;
    if (sum_bias.defined()) sum_bias.zero_();
    if (sum_weight.defined() && tokens_.count() == 0) sum_weight.zero_();
    if (tokens_.are_all()) return;
    if (sum_input.defined()) sum_input.zero_();
    for (const auto output : kOutputs) {
      const Tensor& all = per_token_.*output;
      if (all.defined()) all.fill_(output == &CrossEntropyResult::argmax ? -1 : 0);
    }
  }

  void run_chunk(int64_t first, Tensor logits) const {
    const int64_t count = logits.size(0);
    const Tensor hidden = tokens_.hidden(hidden_, first, count);
    if (bias_.defined()) {
      at::addmm_out(logits, bias_, hidden, weight_.t());
    } else {
      multiply_into(logits, hidden, weight_.t(), 0);
    }
    replace_by_gradient(first, logits.slice(1, 0, classes_));

    const auto& [sum_input, sum_weight, sum_bias] = sums_;
    if (sum_input.defined()) {
      const Tensor all = sum_input.view_as(hidden_);
      const Tensor own =
          tokens_.are_all() ? all.narrow(0, first, count) : all.new_empty(hidden.sizes());
      multiply_into(own, logits, weight_, 0);
      if (!tokens_.are_all()) tokens_.put(all, first, own);
    }
    if (sum_weight.defined()) {
      // Unpadded, in two parts: a fast one, and the last few classes.
      const int64_t even = classes_ / 8 * 8;
      for (const auto& [begin, end] : {std::pair<int64_t, int64_t>(0, even), {even, classes_}}) {
        if (begin == end) continue;
        multiply_into(sum_weight.slice(0, begin, end), logits.slice(1, begin, end).t(), hidden,
                      first > 0);
      }
    }
    if (sum_bias.defined())
      sum_bias.add_(logits.sum(0, false, sum_bias.scalar_type()).slice(0, 0, classes_));
  }

  // Writes the chunk's outputs too.
  void replace_by_gradient(int64_t first, const Tensor& logits) const {
    const auto part = [&](const Tensor& tensor) {
      return tokens_.values(tensor, logits.device(), first, logits.size(0));
    };
    CrossEntropyProblem chunk{logits, part(problem_.target), problem_.weight, problem_.options};
    chunk.options.reduction = "none";
    chunk.options.sample_weight = part(chunk.options.sample_weight);
    chunk.options.normalizer = Tensor();
    CrossEntropyRequest request{.loss = per_token_.loss.defined(),
                                .stats = per_token_.argmax.defined(),
                                .gradient = std::ranges::any_of(sums_, &Tensor::defined),
                                .gradient_buffer = logits,
                                .upstream = upstream_,
                                .targets_checked = true,
                                .first_row = first};
    CrossEntropyUpstream::for_each_member(request.upstream,
                                          [&](const char*, Tensor& all) { all = part(all); });
    const CrossEntropyResult result = run_cross_entropy(chunk, request);
    for (const auto output : kOutputs) {
      if ((result.*output).defined())
        tokens_.put((per_token_.*output).view(-1), first, result.*output);
    }
  }

  const LinearProblem& problem_;
  const KeptTokens& tokens_;
  const CrossEntropyResult& per_token_;
  const CrossEntropyUpstream& upstream_;
  const std::array<Tensor, 3>& sums_;
  const Tensor hidden_, weight_, bias_;
  const int64_t classes_;
};

std::array<Tensor, 3> new_sums(const LinearProblem& problem, std::array<bool, 3> needed) {
  const Tensor& input = problem.input;
  const auto sum_for = [&](bool is_needed, const Tensor& tensor, at::ScalarType dtype) {
    return is_needed ? at::empty_symint(tensor.sym_sizes(), input.options().dtype(dtype))
                     : Tensor();
  };
  // Only float16 lacks the range to hold the input's gradient before its factor is known.
  const bool is_half = input.scalar_type() == at::kHalf;
  return {sum_for(needed[0], input, is_half ? at::kFloat : input.scalar_type()),
          sum_for(needed[1], problem.linear_weight, real_type(input)),
          sum_for(needed[2], problem.linear_bias, real_type(input))};
}

Tensor mean_divisor(const LinearProblem& problem) {
  const LossOptions& options = problem.options;
  if (options.normalizer.defined()) {
    return on_device(options.normalizer, problem.input.device()).to(at::kDouble);
  }
  return weigh_kept_targets(problem.target, problem.weight, options.ignore_index,
                            problem.linear_weight.size(0));
}

}  // namespace

CrossEntropyShape check_linear(const LinearProblem& problem) {
  const Tensor &input = problem.input, &weight = problem.linear_weight;
  check_float("input", input);
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a hidden dimension, but is a scalar");
  TORCH_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(0) > 0,
                    "flashloss: linear_weight must have shape (classes, hidden), with one or more "
                    "classes, but got ",
                    weight.sym_sizes());
  const c10::SymInt classes = weight.sym_size(0);
  check_shape("linear_weight", weight, {classes, input.sym_size(-1)});
  check_float("linear_weight", weight);
  check_device("linear_weight", weight, input);
  check_shape("linear_bias", problem.linear_bias, {classes});
  check_float("linear_bias", problem.linear_bias);
  check_device("linear_bias", problem.linear_bias, input);
  TORCH_CHECK_VALUE(problem.chunk_size.value_or(1) > 0,
                    "flashloss: chunk_size must be positive, but got ", *problem.chunk_size);
  TORCH_CHECK_VALUE(!problem.target.is_floating_point(),
                    "flashloss: linear_cross_entropy's target must hold class indices, since "
                    "probabilities would be as large as the logits");
  const Shape samples = sample_shape(input, input.dim() - 1);
  check_index_target(problem.target, samples, input);
  check_class_weight(problem.weight, classes, input);
  return {input.dim() - 1, samples, check_options(problem.options, samples, input), false};
}

LinearResult run_linear(const LinearProblem& problem, const CrossEntropyRequest& request,
                        std::array<bool, 3> needed) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const CrossEntropyShape shape = check_linear(problem);
  const Tensor& input = problem.input;
  const bool has_sums = needed[0] || needed[1] || needed[2];
  const at::TensorOptions real = input.options().dtype(real_type(input));
  LinearResult result{new_loss_outputs(input, shape.samples, shape.reduction, request),
                      new_sums(problem, needed), at::ones({1}, real)};
  if (input.is_meta()) return result;

  const bool reduces = shape.reduction != core::Reduction::kNone;
  const Tensor divisor = shape.reduction == core::Reduction::kMean
                             ? mean_divisor(problem)
                             : at::ones({}, real.dtype(at::kDouble));
  CrossEntropyUpstream upstream = request.upstream;
  if (reduces && upstream.grad_loss.defined()) upstream.grad_loss = upstream.grad_loss / divisor;
  if (reduces && request.loss && has_sums) upstream.grad_loss = divisor.reciprocal();
  if (has_sums && input.scalar_type() == at::kHalf) {
    const Tensor scale = half_gradient_scale(problem, upstream);
    CrossEntropyUpstream::for_each_member(upstream, [&](const char*, Tensor& gradient) {
      if (gradient.defined()) gradient = gradient * scale;
    });
    result.factor.div_(scale);
  }

  CrossEntropyResult per_token = result.outputs;
  if (reduces && request.loss) per_token.loss = at::empty_symint(shape.samples, real);
  // Last, since the GPU is idle from its wait to the first GEMM.
  const KeptTokens tokens(problem, shape.samples);
  ChunkedPass(problem, tokens, per_token, upstream, result.sums).run();
  if (reduces && request.loss) result.outputs.loss.copy_(per_token.loss.sum(at::kDouble) / divisor);
  return result;
}

Tensor finish_gradient(const Tensor& sum, const Tensor& factor, at::ScalarType dtype,
                       bool may_overwrite) {
  // Saved-tensor hooks may have given it back in any layout.
  const bool aligned = reinterpret_cast<uintptr_t>(read_address(sum)) % 16 == 0;
  const Tensor from = aligned ? sum.contiguous() : sum.clone(at::MemoryFormat::Contiguous);
  Tensor to = may_overwrite && from.scalar_type() == dtype ? from : at::empty_like(from, dtype);
  if (from.is_cpu()) return at::mul_out(to, from, factor);
  kernels::scale(from.device(), {from.numel(),
                                 {read_address(from), dtype_of(from)},
                                 output_values(to),
                                 {read_address(factor), dtype_of(factor)}});
  return to;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>
traced_linear_forward(bool stats, std::array<bool, 3> needed, const LinearProblem& problem) {
  const auto [outputs, sums, factor] = run_linear(problem, {.loss = true, .stats = stats}, needed);
  return all_defined(problem.input, outputs.loss, outputs.logprob, outputs.lse, outputs.entropy,
                     outputs.argmax, sums[0], sums[1], sums[2], factor);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> traced_linear_backward(
    const CrossEntropyUpstream& upstream, std::array<bool, 3> needed,
    const LinearProblem& problem) {
  const auto [outputs, sums, factor] = run_linear(problem, {.upstream = upstream}, needed);
  return all_defined(problem.input, sums[0], sums[1], sums[2], factor);
}

}  // namespace flashloss::ops
