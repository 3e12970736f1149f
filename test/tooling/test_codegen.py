"""What tools/codegen writes, and what it refuses. EXPECTTEST_ACCEPT=1 renews the snapshots."""
# ruff: noqa: E501

import os
import sys
from pathlib import Path

import pytest
import yaml
from expecttest import assert_expected_inline

from tools.codegen.__main__ import generate, main, write
from tools.codegen.parse import BadEntry, parse_manifest

ROOT = Path(__file__).parents[2]

OPERATORS = """
- group: Options
  arguments: str reduction="mean", float? cap=None, Tensor? weight=None

- group: Problem
  arguments: Tensor input, *, $Options options

- func: toy($Problem problem, bool fast=False) -> Tensor
  dispatch:
    CompositeImplicitAutograd: autograd::toy

- func: _toy_forward($Problem problem) -> (Tensor loss, Tensor saved)
  dispatch:
    CPU, Meta: ops::toy_forward
    Autograd: not_implemented

- func: toy_(Tensor(a!) input) -> str
  dispatch:
    CUDA: ops::toy_
    Autograd: fallthrough

- pointwise: hinge(Tensor input, Tensor target, str reduction="mean") -> Tensor
  functor: Hinge
"""

OVERRIDDEN_LOSSES = """
- pointwise: huber_loss(Tensor input, Tensor target, float delta=1.0, str reduction="mean") -> Tensor
  functor: Huber
  stock: {targets: like_input, dtype: input, out: out, backward_out: out}

- pointwise: l1_loss(Tensor input, Tensor target, str reduction="mean") -> Tensor
  functor: AbsoluteError
  stock: {targets: numbers, dtype: promoted}
"""

KERNELS = """
- kernel: everywhere(ToyCall)
  backends: CPU, CUDA

- kernel: gpu_only(ToyCall)
  backends: CUDA
"""

OVERRIDES = """
- override: relu6(Tensor self) -> Tensor
  keys:
    Autograd: previous_kernel
    BackendSelect: redispatch
  guard: override::refuse_relu6
  fused: override::relu6

- override: soft_margin_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor
  out: out
  keys:
    Backend: previous_kernel
  guard: override::refuse_margin
  fused: override::margin
"""

MANIFEST = OPERATORS + KERNELS + OVERRIDES


def generated(*paths, manifest=MANIFEST):
    files = generate(parse_manifest(manifest))
    return "".join(f"==== {path}\n{files[path]}" for path in paths)


def test_operator_declarations():
    assert_expected_inline(
        generated("Operators.h"),
        """\
==== Operators.h
#pragma once
// Generated from codegen.yaml. Do not edit.
#include <ATen/core/Tensor.h>

namespace flashloss {
struct Options {
  std::string reduction{"mean"};
  ::std::optional<double> cap{};
  at::Tensor weight{};
  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    visit("reduction", self.reduction);
    visit("cap", self.cap);
    visit("weight", self.weight);
  }
};
struct Problem {
  at::Tensor input{};
  Options options;
  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    visit("input", self.input);
    visit("reduction", self.options.reduction);
    visit("cap", self.options.cap);
    visit("weight", self.options.weight);
  }
};
namespace autograd { at::Tensor toy(const Problem & problem, bool fast); }
namespace ops { ::std::tuple<at::Tensor,at::Tensor> toy_forward(const Problem & problem); }
namespace dispatch { ::std::tuple<at::Tensor,at::Tensor> _toy_forward(const Problem & problem); }
namespace ops { std::string toy_(at::Tensor & input); }
}  // namespace flashloss
""",
    )


def test_operator_registration():
    assert_expected_inline(
        generated("RegisterOperators.cpp"),
        """\
==== RegisterOperators.cpp
// Generated from codegen.yaml. Do not edit.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>
#include "autograd/pointwise.h"
#include "generated/Operators.h"

namespace flashloss {
static std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}
static void require_tensor(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), "flashloss: ", name, " must not be None");
}
static at::Tensor toy_to_autograd_toy(const at::Tensor & input, ::std::string_view reduction, ::std::optional<double> cap, const ::std::optional<at::Tensor> & weight, bool fast) {
  require_tensor("input", input);
  return autograd::toy(Problem{input, Options{std::string(reduction), cap, weight.value_or(at::Tensor())}}, fast);
}
static ::std::tuple<at::Tensor,at::Tensor> _toy_forward_to_ops_toy_forward(const at::Tensor & input, ::std::string_view reduction, ::std::optional<double> cap, const ::std::optional<at::Tensor> & weight) {
  require_tensor("input", input);
  return ops::toy_forward(Problem{input, Options{std::string(reduction), cap, weight.value_or(at::Tensor())}});
}
::std::tuple<at::Tensor,at::Tensor> dispatch::_toy_forward(const Problem & problem) {
  static const auto op = c10::Dispatcher::singleton()
      .findSchemaOrThrow("flashloss::_toy_forward", "")
      .typed<::std::tuple<at::Tensor,at::Tensor>(const at::Tensor &, ::std::string_view, ::std::optional<double>, const ::std::optional<at::Tensor> &)>();
  return op.call(problem.input, problem.options.reduction, problem.options.cap, if_defined(problem.options.weight));
}
static std::string toy__to_ops_toy_(at::Tensor & input) {
  require_tensor("input", input);
  return ops::toy_(input);
}
static at::Tensor hinge_to_autograd_pointwise_loss(const at::Tensor & input, const at::Tensor & target, ::std::string_view reduction) {
  require_tensor("input", input);
  require_tensor("target", target);
  return autograd::pointwise_loss(PointwiseProblem{"hinge", input, target, {}, {}, std::string(reduction)});
}
TORCH_LIBRARY(flashloss, m) {
  m.def(R"(toy(Tensor input, *, str reduction="mean", float? cap=None, Tensor? weight=None, bool fast=False) -> Tensor)", {at::Tag::pt2_compliant_tag});
  m.def(R"(_toy_forward(Tensor input, *, str reduction="mean", float? cap=None, Tensor? weight=None) -> (Tensor loss, Tensor saved))", {at::Tag::pt2_compliant_tag});
  m.def(R"(toy_(Tensor(a!) input) -> str)", {at::Tag::pt2_compliant_tag});
  m.def(R"(hinge(Tensor input, Tensor target, str reduction="mean") -> Tensor)", {at::Tag::pt2_compliant_tag});
}
TORCH_LIBRARY_IMPL(flashloss, CompositeImplicitAutograd, m) {
  m.impl("toy", TORCH_FN(toy_to_autograd_toy));
  m.impl("hinge", TORCH_FN(hinge_to_autograd_pointwise_loss));
}
TORCH_LIBRARY_IMPL(flashloss, CPU, m) {
  m.impl("_toy_forward", TORCH_FN(_toy_forward_to_ops_toy_forward));
}
TORCH_LIBRARY_IMPL(flashloss, Meta, m) {
  m.impl("_toy_forward", TORCH_FN(_toy_forward_to_ops_toy_forward));
}
TORCH_LIBRARY_IMPL(flashloss, Autograd, m) {
  m.impl("_toy_forward", torch::autograd::autogradNotImplementedFallback());
  m.impl("toy_", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(flashloss, CUDA, m) {
  m.impl("toy_", TORCH_FN(toy__to_ops_toy_));
}
TORCH_LIBRARY_IMPL(flashloss, FuncTorchBatchedDecomposition, m) {
  m.impl("hinge", TORCH_FN(hinge_to_autograd_pointwise_loss));
}
}  // namespace flashloss
""",
    )


def test_pointwise_losses():
    assert_expected_inline(
        generated(
            "PointwiseLosses.h",
            "cuda/PointwiseLosses.cpp",
            "cuda/huber_loss.cu",
            manifest=OVERRIDDEN_LOSSES,
        ),
        """\
==== PointwiseLosses.h
#pragma once
// Generated from codegen.yaml. Do not edit.
#include <string_view>
#include "core/pointwise/huber_loss.h"
#include "core/pointwise/l1_loss.h"

namespace flashloss {
namespace core { inline constexpr std::string_view kPointwiseNames[] = {"huber_loss", "l1_loss"}; }
template <class Visit>
void visit_pointwise_loss(int index, const double (&options)[2], Visit&& visit) {
  if (index == 0) visit(core::Huber(options[0]));
  if (index == 1) visit(core::AbsoluteError());
}
}  // namespace flashloss
==== cuda/PointwiseLosses.cpp
// Generated from codegen.yaml. Do not edit.
#include "core/pointwise/pointwise_call.h"

namespace flashloss {
namespace cuda {
struct Runtime;
void run_huber_loss(const Runtime& runtime, const core::PointwiseCall& call);
void run_l1_loss(const Runtime& runtime, const core::PointwiseCall& call);
void pointwise(const Runtime& runtime, const core::PointwiseCall& call) {
  if (call.functor == 0) run_huber_loss(runtime, call);
  if (call.functor == 1) run_l1_loss(runtime, call);
}
}  // namespace cuda
}  // namespace flashloss
==== cuda/huber_loss.cu
// Generated from codegen.yaml. Do not edit.
#include "core/pointwise/huber_loss.h"
#include "cuda/pointwise/engine.cuh"

namespace flashloss {
namespace cuda {
void run_huber_loss(const Runtime& runtime, const core::PointwiseCall& call) {
  run_pointwise(runtime, call, core::Huber(call.options[0]));
}
}  // namespace cuda
}  // namespace flashloss
""",
    )


def test_device_kernels():
    paths = ["DeviceKernels.h", "RegisterCpuKernels.cpp", "cuda/RegisterCudaKernels.cpp"]
    assert_expected_inline(
        generated(*paths),
        """\
==== DeviceKernels.h
#pragma once
// Generated from codegen.yaml. Do not edit.
#include "ops/device_kernel.h"

namespace flashloss {
namespace core { struct ToyCall; }
namespace kernels { extern DeviceKernel<core::ToyCall> everywhere; }
namespace cpu::DEFAULT { void everywhere(const core::ToyCall& call); }
namespace cpu::AVX2 { void everywhere(const core::ToyCall& call); }
namespace cpu::AVX512 { void everywhere(const core::ToyCall& call); }
namespace cuda { struct Runtime; void everywhere(const Runtime& runtime, const core::ToyCall& call); }
namespace kernels { extern DeviceKernel<core::ToyCall> gpu_only; }
namespace cuda { struct Runtime; void gpu_only(const Runtime& runtime, const core::ToyCall& call); }
}  // namespace flashloss
==== RegisterCpuKernels.cpp
// Generated from codegen.yaml. Do not edit.
#include "generated/DeviceKernels.h"

namespace flashloss {
DeviceKernel<core::ToyCall> kernels::everywhere{"everywhere", FLASHLOSS_BEST_CPU_KERNEL(everywhere)};
DeviceKernel<core::ToyCall> kernels::gpu_only{"gpu_only", nullptr};
}  // namespace flashloss
==== cuda/RegisterCudaKernels.cpp
// Generated from codegen.yaml. Do not edit.
#include "generated/DeviceKernels.h"
#include "cuda_runtime/runtime.h"

namespace flashloss {
[[maybe_unused]] static const bool registered = [] {
  kernels::everywhere.cuda = [](const auto& call) { cuda::everywhere(cuda::current_runtime(), call); };
  kernels::gpu_only.cuda = [](const auto& call) { cuda::gpu_only(cuda::current_runtime(), call); };
  return true;
}();
}  // namespace flashloss
""",
    )


def test_overrides():
    assert_expected_inline(
        generated("Overrides.h", "RegisterOverrides.cpp"),
        """\
==== Overrides.h
#pragma once
// Generated from codegen.yaml. Do not edit.
#include <ATen/core/Tensor.h>

namespace flashloss {
namespace override { const char* refuse_relu6(const at::Tensor & self); }
namespace override { at::Tensor relu6(const at::Tensor & self); }
namespace override { const char* refuse_margin(const at::Tensor & self, const at::Tensor & target, int64_t reduction); }
namespace override { at::Tensor margin(const at::Tensor & self, const at::Tensor & target, int64_t reduction); }
}  // namespace flashloss
==== RegisterOverrides.cpp
// Generated from codegen.yaml. Do not edit.
#include "generated/Overrides.h"
#include "override/pointwise_losses.h"
#include "override/route.h"

namespace flashloss {
static override::Site relu6_at_Autograd_site("relu6", "", override::Key::Autograd, override::Fallback::previous_kernel);
static at::Tensor relu6_at_Autograd(c10::DispatchKeySet keys, const at::Tensor & self) {
  return override::route<at::Tensor>(
      relu6_at_Autograd_site, keys, override::refuse_relu6, override::relu6,
      std::tie(), self);
}
static override::Site relu6_at_BackendSelect_site("relu6", "", override::Key::BackendSelect, override::Fallback::redispatch);
static at::Tensor relu6_at_BackendSelect(c10::DispatchKeySet keys, const at::Tensor & self) {
  return override::route<at::Tensor>(
      relu6_at_BackendSelect_site, keys, override::refuse_relu6, override::relu6,
      std::tie(), self);
}
static override::Site soft_margin_loss_at_Backend_site("soft_margin_loss", "", override::Key::Backend, override::Fallback::previous_kernel);
static at::Tensor soft_margin_loss_at_Backend(c10::DispatchKeySet keys, const at::Tensor & self, const at::Tensor & target, int64_t reduction) {
  return override::route<at::Tensor>(
      soft_margin_loss_at_Backend_site, keys, override::refuse_margin, override::margin,
      std::tie(), self, target, reduction);
}
static override::Site soft_margin_loss_out_at_Backend_site("soft_margin_loss", "out", override::Key::Backend, override::Fallback::previous_kernel);
static at::Tensor & soft_margin_loss_out_at_Backend(c10::DispatchKeySet keys, const at::Tensor & self, const at::Tensor & target, int64_t reduction, at::Tensor & out) {
  return override::route<at::Tensor &>(
      soft_margin_loss_out_at_Backend_site, keys, override::refuse_margin, override::margin,
      std::tie(out), self, target, reduction);
}
void override::install(torch::Library& aten, c10::DeviceType device) {
  relu6_at_Autograd_site.install(aten, device, TORCH_FN(relu6_at_Autograd));
  relu6_at_BackendSelect_site.install(aten, device, TORCH_FN(relu6_at_BackendSelect));
  soft_margin_loss_at_Backend_site.install(aten, device, TORCH_FN(soft_margin_loss_at_Backend));
  soft_margin_loss_out_at_Backend_site.install(aten, device, TORCH_FN(soft_margin_loss_out_at_Backend));
}
}  // namespace flashloss
""",
    )


def test_pointwise_entry_gives_the_override():
    overrides = parse_manifest(OVERRIDDEN_LOSSES).overrides
    assert [(str(each.schema.name), [*each.fallback_by_key]) for each in overrides] == [
        ("huber_loss", ["Autograd", "Backend"]),
        ("huber_loss_backward", ["Backend"]),
        ("l1_loss", ["Autograd", "BackendSelect"]),
    ]
    text = generated("RegisterOverrides.cpp", manifest=OVERRIDDEN_LOSSES)
    assert_expected_inline(
        "\n".join(line for line in text.splitlines() if ".loss = " in line),
        """\
  return function({.loss = "huber_loss", .targets = override::StockTargets::like_input, .dtype = override::StockDtype::input, .layout = ops::Layout::kInput, .gradient_layout = ops::Layout::kInput, .self = self, .target = target, .reduction = reduction, .options = {double(delta)}});
  return function({.loss = "huber_loss", .targets = override::StockTargets::like_input, .dtype = override::StockDtype::input, .layout = ops::Layout::kInput, .gradient_layout = ops::Layout::kInput, .grad_output = grad_output, .self = self, .target = target, .reduction = reduction, .options = {double(delta)}});
  return function({.loss = "l1_loss", .targets = override::StockTargets::numbers, .dtype = override::StockDtype::promoted, .layout = ops::Layout::kInput, .gradient_layout = ops::Layout::kInput, .self = self, .target = target, .reduction = reduction, .options = {}});""",
    )


def run_generator(manifest, output, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["codegen", str(manifest), "--output", str(output)])
    main()


def test_every_entry_of_the_real_manifest_is_registered(tmp_path, monkeypatch):
    run_generator(ROOT / "codegen.yaml", tmp_path, monkeypatch)
    registration = "".join(path.read_text() for path in tmp_path.rglob("Register*.cpp"))
    traces = {
        "group": "{}{{",
        "func": 'm.impl("{}"',
        "pointwise": 'm.impl("{}"',
        "kernel": "kernels::{}",
        "override": '_site("{}", ""',
    }
    for entry in yaml.safe_load((ROOT / "codegen.yaml").read_text()):
        kind, text = next(iter(entry.items()))
        assert traces[kind].format(text.partition("(")[0]) in registration


def test_only_changed_files_are_written_and_stale_ones_go(tmp_path):
    write({"same.h": "a", "cuda/changed.cpp": "b", "stale.cpp": "c"}, tmp_path)
    os.utime(tmp_path / "same.h", (0, 0))
    write({"same.h": "a", "cuda/changed.cpp": "d"}, tmp_path)
    assert (tmp_path / "same.h").stat().st_mtime == 0
    assert (tmp_path / "cuda/changed.cpp").read_text() == "d"
    assert not (tmp_path / "stale.cpp").exists()


# An edit of MANIFEST, and how the message starts.
BAD_ENTRIES = [
    ("- kernel: gpu_only", "- kernal: gpu_only", "kernal 'gpu_only': unknown kind of entry"),
    ("functor: Hinge", "funktor: Hinge", "pointwise 'hinge': unknown key 'funktor'"),
    ("  functor: Hinge\n", "", "pointwise 'hinge': missing key 'functor'"),
    ("  fused: override::relu6\n", "", "override 'relu6': missing key 'fused'"),
    ("group: Problem", "group: Options", "group 'Options': duplicate group"),
    ("func: _toy_forward", "func: toy", "func 'toy': duplicate operator"),
    ("pointwise: hinge", "pointwise: toy", "pointwise 'toy': duplicate operator"),
    ("kernel: gpu_only", "kernel: everywhere", "kernel 'everywhere': duplicate kernel"),
    ("override: soft_margin_loss", "override: relu6", "override 'relu6': duplicate override"),
    ("Autograd: fallthrough", "CUDA: ops::other", "line 19: duplicate key 'CUDA'"),
    ("Autograd: not_implemented", "CPU: a::b", "func '_toy_forward': duplicate dispatch key 'CPU'"),
    ("CUDA: ops::toy_", "GPU: ops::toy_", "func 'toy_': unknown dispatch key 'GPU'"),
    ("autograd::toy", "toy", "func 'toy': expected namespace::function, got 'toy'"),
    ("$Options options", "$Option options", "group 'Problem': unknown group 'Option'"),
    ("dtype: input", "dtype: input, layout: own", "pointwise 'huber_loss': unknown layout 'own'"),
    ("$Options options", "$Options", "group 'Problem': expected $Group name"),
    ("input) -> str", "input)", "func 'toy_': expected name(arguments) -> returns"),
    ("bool fast", "boolean fast", "func 'toy': unrecognized type boolean"),
    ("hinge(Tensor input", "hinge(Tensor x", "pointwise 'hinge': unknown argument 'x'"),
    ("hinge(Tensor input, ", "hinge(", "pointwise 'hinge': a pointwise loss takes input"),
    (
        "hinge(",
        "hinge(float a, float b, bool c, ",
        "pointwise 'hinge': a pointwise loss takes at most 2",
    ),
    ("dtype: input", "dtypes: input", "pointwise 'huber_loss': unknown key 'dtypes'"),
    ("dtype: input", "dtype: wide", "pointwise 'huber_loss': unknown dtype 'wide'"),
    ("like_input", "any", "pointwise 'huber_loss': unknown kind of targets 'any'"),
    (
        "float delta=1.0, ",
        "",
        "pointwise 'huber_loss': unknown argument of aten::huber_loss 'delta'",
    ),
    ("l1_loss(", "l1_loss(float beta, ", "pointwise 'l1_loss': aten::l1_loss has no option 'beta'"),
    ("l1_loss(", "l0_loss(", "pointwise 'l0_loss': the installed torch has no aten::l0_loss"),
    ("gpu_only(ToyCall)", "gpu_only", "kernel 'gpu_only': expected name(ParameterStruct)"),
    ("backends: CUDA", "backends: MPS", "kernel 'gpu_only': unknown backend 'MPS'"),
    ("relu6(", "relu7(", "override 'relu7': the installed torch has no aten::relu7"),
    (
        "int reduction=Mean",
        "int reduction",
        "override 'soft_margin_loss': the signature differs from the installed torch's "
        "aten::soft_margin_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor",
    ),
    (
        "out: out",
        "out: result",
        "override 'soft_margin_loss': the installed torch has no aten::soft_margin_loss.result",
    ),
    ("Backend: prev", "Autograd: prev", "override 'soft_margin_loss': an out= overload is served"),
    ("BackendSelect:", "Meta:", "override 'relu6': unknown dispatch key 'Meta'"),
    ("redispatch", "stock", "override 'relu6': unknown fallback 'stock'"),
]


@pytest.mark.parametrize(
    ("good", "bad", "message"), BAD_ENTRIES, ids=[message[:60] for *_, message in BAD_ENTRIES]
)
def test_bad_entry_is_named(good, bad, message):
    with pytest.raises(BadEntry) as error:
        parse_manifest((MANIFEST + OVERRIDDEN_LOSSES).replace(good, bad))
    assert str(error.value).startswith(message)


def test_bad_entry_stops_the_generator_before_it_writes(tmp_path, monkeypatch):
    manifest = tmp_path / "bad.yaml"
    manifest.write_text(MANIFEST.replace("functor", "funktor"))
    with pytest.raises(SystemExit, match="bad.yaml: pointwise 'hinge': unknown key 'funktor'"):
        run_generator(manifest, tmp_path / "generated", monkeypatch)
    assert not (tmp_path / "generated").exists()
