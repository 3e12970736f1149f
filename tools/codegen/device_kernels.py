"""The tables through which device-agnostic operators reach the CPU and CUDA kernels."""

from collections.abc import Iterator

from . import cpp
from .model import DeviceKernel, Manifest

_CPU_CAPABILITIES = ("DEFAULT", "AVX2", "AVX512")


def _declarations(kernel: DeviceKernel) -> Iterator[str]:
    function = f"void {kernel.name}(const core::{kernel.call}& call);"
    yield f"namespace core {{ struct {kernel.call}; }}"
    yield f"namespace kernels {{ extern DeviceKernel<core::{kernel.call}> {kernel.name}; }}"
    if "CPU" in kernel.backends:
        yield from (f"namespace cpu::{name} {{ {function} }}" for name in _CPU_CAPABILITIES)
    if "CUDA" in kernel.backends:
        on_cuda = function.replace("(", "(const Runtime& runtime, ")
        yield f"namespace cuda {{ struct Runtime; {on_cuda} }}"


def _table(kernel: DeviceKernel) -> str:
    on_cpu = f"FLASHLOSS_BEST_CPU_KERNEL({kernel.name})" if "CPU" in kernel.backends else "nullptr"
    return f'DeviceKernel<core::{kernel.call}> kernels::{kernel.name}{{"{kernel.name}", {on_cpu}}};'


def _cuda_registration(manifest: Manifest) -> Iterator[str]:
    yield "[[maybe_unused]] static const bool registered = [] {"
    for kernel in manifest.device_kernels:
        if "CUDA" in kernel.backends:
            body = f"cuda::{kernel.name}(cuda::current_runtime(), call);"
            yield f"  kernels::{kernel.name}.cuda = [](const auto& call) {{ {body} }};"
    yield "  return true;"
    yield "}();"


def files(manifest: Manifest) -> dict[str, str]:
    kernels = manifest.device_kernels
    declarations = dict.fromkeys(line for kernel in kernels for line in _declarations(kernel))
    own_header = ['"generated/DeviceKernels.h"']
    return {
        "DeviceKernels.h": cpp.header(['"ops/device_kernel.h"'], declarations),
        "RegisterCpuKernels.cpp": cpp.source(own_header, map(_table, kernels)),
        "cuda/RegisterCudaKernels.cpp": cpp.source(
            [*own_header, '"cuda_runtime/runtime.h"'], _cuda_registration(manifest)
        ),
    }
