# Every operator of flashloss, once. tools/codegen turns this file into the C++ declarations and
# registration; docs/architecture.md describes each kind of entry.

# ---- Argument groups. `$Name` in a schema stands for the arguments; kernels receive one struct.

- group: LossOptions
  arguments: >-
    int ignore_index=-100, str reduction="mean", float label_smoothing=0.0, float logit_scale=1.0,
    float? softcap=None, float temperature=1.0, float z_loss=0.0, Tensor? sample_weight=None,
    Tensor? normalizer=None, Tensor? learned_scale=None, Tensor? learned_temperature=None

- group: CrossEntropyProblem
  arguments: >-
    Tensor input, Tensor target, Tensor? weight=None, *, $LossOptions options, int? dim=None,
    Tensor? partial_lse=None

# Where a rank's classes lie in a sharded vocabulary, and every rank's row summaries.
- group: Shard
  arguments: int first_class=0, int? total_classes=None, Tensor? summaries=None

- group: RowUpstream
  arguments: >-
    Tensor? grad_loss, Tensor? grad_logprob, Tensor? grad_lse, Tensor? grad_entropy,
    Tensor? grad_divergence

- group: ChunkOptions
  arguments: >-
    int? chunk_size=None, ScalarType? logits_dtype=None, int? max_saved_bytes=None,
    bool? low_memory=None

- group: LinearProblem
  arguments: >-
    Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None,
    $ChunkOptions chunks, Tensor? weight=None, $LossOptions options

# Where a rank's rows of the weight lie in a sharded vocabulary, and who holds the others.
- group: Ranks
  arguments: >-
    int first_class=0, int? total_classes=None, int rank=0, int world_size=1, str group_name=""

- group: DivergenceOptions
  arguments: >-
    float beta=0.0, float teacher_logit_scale=1.0, float? teacher_softcap=None,
    float target_weight=0.0

- group: Teacher
  arguments: >-
    Tensor? teacher_input=None, Tensor? teacher_weight=None, Tensor? teacher_bias=None,
    $DivergenceOptions divergence

# The arguments of all the head's losses, from which head::loss_of() tells which one is meant. If the
# weight is autocast's cast, its gradient has `uncast_dtype`.
- group: Head
  arguments: >-
    $LinearProblem problem, Tensor? index=None, $Teacher teacher, $Ranks ranks, bool stats=False,
    bool has_own_gemm=False, ScalarType? uncast_dtype=None

- group: ScalingArguments
  arguments: >-
    float logit_scale=1.0, float? softcap=None, float temperature=1.0, Tensor? learned_scale=None,
    Tensor? learned_temperature=None

- group: DistillationOptions
  arguments: >-
    $DivergenceOptions divergence, $ScalingArguments scaling, Tensor? mask=None,
    Tensor? target=None, int ignore_index=-100, str reduction="mean", Tensor? sample_weight=None,
    Tensor? normalizer=None

- group: TwoHeads
  arguments: >-
    Tensor input, Tensor linear_weight, Tensor teacher_input, Tensor teacher_weight, *,
    Tensor? linear_bias=None, Tensor? teacher_bias=None, int? chunk_size=None,
    ScalarType? logits_dtype=None

# The student's target holds the mask too.
- group: DistillationProblem
  arguments: $CrossEntropyProblem student, Tensor teacher, $DivergenceOptions divergence

- group: NllProblem
  arguments: >-
    Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100, str reduction="mean"

# The options are for the functor. A mean divides by `divisor`, or without one by the count.
- group: PointwiseProblem
  arguments: >-
    str loss, Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight, str reduction,
    float first_option=0.0, float second_option=0.0, Tensor? divisor=None

# ---- Device kernels, each over one parameter struct of native/core.

- kernel: plan_gradient(PlanCall)
  backends: CPU, CUDA

- kernel: cross_entropy(CrossEntropyCall)
  backends: CPU, CUDA

- kernel: rescale(RescaleCall)
  backends: CPU, CUDA

- kernel: distillation(DistillationCall)
  backends: CPU, CUDA

- kernel: log_softmax(LogSoftmaxCall)
  backends: CUDA

- kernel: log_softmax_backward(LogSoftmaxBackwardCall)
  backends: CUDA

- kernel: nll_forward(NllCall)
  backends: CPU, CUDA

- kernel: nll_backward(NllCall)
  backends: CPU, CUDA

- kernel: pointwise(PointwiseCall)
  backends: CPU, CUDA

- kernel: picks(PicksCall)
  backends: CPU, CUDA

- kernel: logits_gemm(LogitsGemmCall)
  backends: CUDA

- kernel: narrow_forward(NarrowCall)
  backends: CUDA

- kernel: narrow_backward(NarrowCall)
  backends: CUDA

- kernel: scale(ScaleCall)
  backends: CUDA

# ---- Cross entropy

- func: cross_entropy($CrossEntropyProblem problem, bool inplace_backward=False) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::cross_entropy

- func: >-
    cross_entropy_with_stats($CrossEntropyProblem problem, bool inplace_backward=False)
    -> (Tensor loss, Tensor logprob, Tensor lse, Tensor entropy, Tensor argmax)
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::cross_entropy_with_stats

- func: cross_entropy_forward($CrossEntropyProblem problem) -> (Tensor loss, Tensor lse)
  dispatch:
    CPU, CUDA, Meta: ops::cross_entropy_forward
    Autograd: fallthrough

- func: >-
    cross_entropy_backward(Tensor grad_output, Tensor input, Tensor target, Tensor lse,
    Tensor? weight=None, *, $LossOptions options, int? dim=None) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::cross_entropy_backward
    Autograd: fallthrough

- func: >-
    cross_entropy_with_gradient($CrossEntropyProblem problem, Tensor? grad_output=None)
    -> (Tensor loss, Tensor grad_input)
  dispatch:
    CPU, CUDA, Meta: ops::cross_entropy_with_gradient
    Autograd: fallthrough

- func: >-
    cross_entropy_with_gradient_(Tensor(a!) input, Tensor target, Tensor? weight=None, *,
    $LossOptions options, int? dim=None, Tensor? partial_lse=None, Tensor? grad_output=None)
    -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::cross_entropy_with_gradient_
    Autograd: fallthrough

# Like the override, it holds a tensor of its own in place of the logits.
- func: _cross_entropy_holding_gradient($CrossEntropyProblem problem) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: >-
      autograd::cross_entropy_holding_gradient

- func: >-
    _rescale_held_gradient(Tensor grad_output, Tensor held_for, $CrossEntropyProblem problem)
    -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::traced_rescale_held_gradient
    Autograd: not_implemented

- func: _summarize_shard($CrossEntropyProblem problem, $Shard shard, bool stats=False) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::summarize_shard
    Autograd: fallthrough

- func: >-
    _sharded_cross_entropy($CrossEntropyProblem problem, $Shard shard, bool stats=False,
    bool inplace_backward=False) -> Tensor[]
  dispatch:
    CompositeImplicitAutograd: autograd::sharded_cross_entropy

- func: >-
    _cross_entropy_forward(bool saves_summaries, $CrossEntropyProblem problem, $Shard shard,
    bool stats=False)
    -> (Tensor loss, Tensor logprob, Tensor lse, Tensor entropy, Tensor argmax, Tensor summaries,
    Tensor divisor)
  dispatch:
    CPU, CUDA, Meta: ops::traced_cross_entropy_forward
    Autograd: not_implemented

- func: >-
    _cross_entropy_backward($RowUpstream upstream, Tensor? divisor, bool[3] needed,
    $CrossEntropyProblem problem, $Shard shard)
    -> (Tensor grad_input, Tensor grad_target, Tensor grad_scaling)
  dispatch:
    CPU, CUDA, Meta: ops::traced_cross_entropy_backward
    Autograd: not_implemented

- func: >-
    _describe_row_kernel(int classes, int element_bytes, bool contiguous, bool samples_adjacent,
    bool has_clusters) -> str
  dispatch:
    CompositeImplicitAutograd: ops::describe_row_kernel

# At the backend key alone, this composite op would lose its gradient; at Autograd alone, it would
# be skipped under inference_mode; at both, export would stop decomposing it.
- override: >-
    cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean,
    SymInt ignore_index=-100, float label_smoothing=0.0) -> Tensor
  keys:
    Autograd: previous_kernel
    BackendSelect: redispatch
  guard: override::refuse_cross_entropy
  fused: override::cross_entropy

# ---- Linear + cross entropy

- func: linear_cross_entropy($LinearProblem problem) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::linear_cross_entropy

- func: >-
    linear_cross_entropy_with_stats($LinearProblem problem)
    -> (Tensor loss, Tensor logprob, Tensor lse, Tensor entropy, Tensor argmax)
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: >-
      autograd::linear_cross_entropy_with_stats

- func: >-
    _sharded_linear_cross_entropy($LinearProblem problem, $Ranks ranks, bool stats=False)
    -> Tensor[]
  dispatch:
    CompositeImplicitAutograd: autograd::sharded_linear_cross_entropy

- func: >-
    _head_forward(int early_work, bool[4] needed, $Head head) -> (Tensor[] outputs, Tensor[] memory)
  dispatch:
    CPU, CUDA, Meta: head::forward_operator
    Autograd: not_implemented

- func: >-
    _head_backward($RowUpstream upstream, Tensor[] memory, int done, int serving_sum,
    bool[4] needed, $Head head) -> Tensor[]
  dispatch:
    CPU, CUDA, Meta: head::backward_operator
    Autograd: not_implemented

# linear_token_loss calls these from eager Python. An absent result is None. The first checks the
# call, and gives the input after autocast, the selected tokens, and how many make a part, or 0 if
# one call of the head is better.
- func: >-
    _plan_token_loss(bool[4] needed, $LinearProblem problem)
    -> (Tensor input, Tensor selection, int part_tokens, bool has_own_gemm)
  dispatch:
    CompositeImplicitAutograd: autograd::plan_token_loss

# It uses up the `memory` of a forward that kept its matrix. head::finish_part() has the results.
- func: >-
    _head_add_gradients(Tensor? weight_sum, $RowUpstream upstream, Tensor[] memory, bool[4] needed,
    $Head head) -> Tensor[]
  dispatch:
    CPU, CUDA: head::add_gradients_operator
    Autograd: fallthrough

- func: _scale_into(Tensor(a!) result, Tensor total, Tensor factor) -> ()
  dispatch:
    CPU, CUDA: head::scale_operator
    Autograd: fallthrough

- func: _has_own_gemm(Device device) -> bool
  dispatch:
    CompositeImplicitAutograd: head::has_own_gemm

- func: _describe_head_plan(bool[4] needed, $Head head) -> str
  dispatch:
    CompositeImplicitAutograd: head::describe_plan

- func: _gather_over_ranks(Tensor own, int world_size, str group_name) -> Tensor
  dispatch:
    CompositeImplicitAutograd: ops::gather_over_ranks

# ---- Log-probabilities

- func: log_probs(Tensor input, Tensor index, *, int dim=-1, $ScalingArguments scaling) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::log_probs

- func: >-
    linear_log_probs(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None,
    $ChunkOptions chunks, $ScalingArguments scaling) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::linear_log_probs

- func: >-
    _picks_forward(Tensor index, $CrossEntropyProblem problem)
    -> (Tensor logprobs, Tensor summaries)
  dispatch:
    CPU, CUDA, Meta: ops::picks_forward
    Autograd: not_implemented

- func: >-
    _picks_backward(Tensor grad_output, Tensor index, Tensor summaries,
    $CrossEntropyProblem problem) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::picks_backward
    Autograd: not_implemented

# ---- Distillation

- func: >-
    distillation_loss(Tensor input, Tensor teacher, *, int dim=-1, $DistillationOptions options)
    -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::distillation_loss

- func: >-
    distillation_loss_with_stats(Tensor input, Tensor teacher, *, int dim=-1,
    $DistillationOptions options) -> (Tensor loss, Tensor divergence, Tensor entropy)
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::distillation_loss_with_stats

- func: linear_distillation_loss($TwoHeads heads, $DistillationOptions options) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::linear_distillation_loss

- func: >-
    linear_distillation_loss_with_stats($TwoHeads heads, $DistillationOptions options)
    -> (Tensor loss, Tensor divergence, Tensor entropy)
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: >-
      autograd::linear_distillation_loss_with_stats

- func: >-
    _distillation_forward(bool saves_summaries, bool stats, $DistillationProblem problem)
    -> (Tensor loss, Tensor divergence, Tensor entropy, Tensor summaries, Tensor divisor)
  dispatch:
    CPU, CUDA, Meta: ops::traced_distillation_forward
    Autograd: not_implemented

- func: >-
    _distillation_backward($RowUpstream upstream, Tensor? summaries, Tensor? divisor,
    $DistillationProblem problem) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::traced_distillation_backward
    Autograd: not_implemented

# ---- log_softmax

- override: _log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor
  out: out
  keys:
    Backend: previous_kernel
  guard: override::refuse_log_softmax
  fused: override::log_softmax

- override: >-
    _log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)
    -> Tensor
  out: out
  keys:
    Backend: previous_kernel
  guard: override::refuse_log_softmax_backward
  fused: override::log_softmax_backward

# ---- Negative log likelihood

- func: nll_loss($NllProblem problem) -> Tensor
  dispatch:
    CompositeImplicitAutograd, FuncTorchBatchedDecomposition: autograd::nll_loss

- func: _nll_loss_forward($NllProblem problem) -> (Tensor loss, Tensor total_weight)
  dispatch:
    CPU, CUDA, Meta: ops::traced_nll_forward
    Autograd: not_implemented

- func: _nll_loss_backward(Tensor grad_output, Tensor total_weight, $NllProblem problem) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::nll_backward
    Autograd: not_implemented

- override: >-
    nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction,
    SymInt ignore_index) -> (Tensor output, Tensor total_weight)
  out: output
  keys:
    Backend: previous_kernel
  guard: override::refuse_nll_forward
  fused: override::nll_forward

- override: >-
    nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight,
    int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor
  out: grad_input
  keys:
    Backend: previous_kernel
  guard: override::refuse_nll_backward
  fused: override::nll_backward

- override: >-
    nll_loss2d_forward(Tensor self, Tensor target, Tensor? weight, int reduction,
    SymInt ignore_index) -> (Tensor output, Tensor total_weight)
  out: output
  keys:
    Backend: previous_kernel
  guard: override::refuse_nll2d_forward
  fused: override::nll_forward

- override: >-
    nll_loss2d_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight,
    int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor
  out: grad_input
  keys:
    Backend: previous_kernel
  guard: override::refuse_nll2d_backward
  fused: override::nll_backward

# ---- Pointwise losses

- pointwise: >-
    binary_cross_entropy(Tensor input, Tensor target, Tensor? weight=None, str reduction="mean")
    -> Tensor
  functor: BinaryCrossEntropy
  stock: {targets: like_input, dtype: input, out: out, backward_out: grad_input}

# Stock works in place on 1 - target, so its loss has the target's dtype and layout.
- pointwise: >-
    binary_cross_entropy_with_logits(Tensor input, Tensor target, Tensor? weight=None,
    str reduction="mean", Tensor? pos_weight=None) -> Tensor
  functor: BinaryCrossEntropyWithLogits
  stock: {targets: floating, dtype: target, layout: target, out: out}

- pointwise: soft_margin_loss(Tensor input, Tensor target, str reduction="mean") -> Tensor
  functor: SoftMargin
  stock:
    {targets: numbers_or_bool, dtype: input, gradient_layout: target, out: out,
     backward_out: grad_input}

# Stock's backward of this loss and of Huber's rejects a target of another dtype.
- pointwise: >-
    mse_loss(Tensor input, Tensor target, str reduction="mean", Tensor? weight=None) -> Tensor
  functor: SquaredError
  stock: {targets: like_input, dtype: input, gradient_layout: contiguous, out: out}

- pointwise: >-
    l1_loss(Tensor input, Tensor target, str reduction="mean", Tensor? weight=None) -> Tensor
  functor: AbsoluteError
  stock: {targets: numbers, dtype: promoted, gradient_layout: upstream}

- pointwise: >-
    smooth_l1_loss(Tensor input, Tensor target, str reduction="mean", float beta=1.0) -> Tensor
  functor: SmoothL1
  stock: {targets: numbers_or_bool, dtype: promoted, gradient_layout: contiguous, out: out}

- pointwise: >-
    huber_loss(Tensor input, Tensor target, str reduction="mean", float delta=1.0,
    Tensor? weight=None) -> Tensor
  functor: Huber
  stock: {targets: like_input, dtype: input, gradient_layout: contiguous, out: out}

- pointwise: >-
    kl_div(Tensor input, Tensor target, str reduction="mean", bool log_target=False) -> Tensor
  functor: KlDivergence
  stock: {targets: floating, dtype: promoted, layout: target, gradient_layout: upstream}

- pointwise: >-
    sigmoid_focal_loss(Tensor input, Tensor target, float alpha=0.25, float gamma=2.0,
    str reduction="none") -> Tensor
  functor: SigmoidFocal

- func: _pointwise_forward($PointwiseProblem problem) -> Tensor
  dispatch:
    CPU, CUDA, Meta: ops::traced_pointwise_forward
    Autograd: not_implemented

- func: >-
    _pointwise_backward(Tensor grad_output, bool[2] needed, $PointwiseProblem problem)
    -> (Tensor grad_input, Tensor grad_target)
  dispatch:
    CPU, CUDA, Meta: ops::traced_pointwise_backward
    Autograd: not_implemented

# ---- The switch, its counters and the settings

- func: _set_enabled(str device, bool enabled) -> ()
  dispatch:
    CompositeImplicitAutograd: override::set_enabled

- func: _is_enabled(str device) -> bool
  dispatch:
    CompositeImplicitAutograd: override::is_enabled

- func: _why_unusable(Device device) -> str
  dispatch:
    CompositeImplicitAutograd: ops::why_device_is_unusable

- func: _stats() -> (str[] operators, str[] reasons, int[] counts)
  dispatch:
    CompositeImplicitAutograd: override::stats

- func: _reset_stats() -> ()
  dispatch:
    CompositeImplicitAutograd: override::reset_stats

- func: _set_setting(str name, int value) -> ()
  dispatch:
    CompositeImplicitAutograd: ops::set_setting

- func: _get_setting(str name) -> int
  dispatch:
    CompositeImplicitAutograd: ops::get_setting
