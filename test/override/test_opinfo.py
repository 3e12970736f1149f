"""PyTorch's own OpInfo and ModuleInfo samples and error inputs, under the override."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from stock import (
    FLOAT_DTYPES,
    assert_agree,
    assert_raises_like_stock,
    assert_served_like_stock,
    copied,
    exact,
    served,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("override")

MODULES = {
    "cross_entropy": torch.nn.CrossEntropyLoss,
    "nll_loss": torch.nn.NLLLoss,
    "binary_cross_entropy": torch.nn.BCELoss,
    "binary_cross_entropy_with_logits": torch.nn.BCEWithLogitsLoss,
    "soft_margin_loss": torch.nn.SoftMarginLoss,
    "mse_loss": torch.nn.MSELoss,
    "l1_loss": torch.nn.L1Loss,
    "smooth_l1_loss": torch.nn.SmoothL1Loss,
    "huber_loss": torch.nn.HuberLoss,
    "kl_div": torch.nn.KLDivLoss,
}


@pytest.fixture(scope="module")
def databases():
    # The import takes seconds, and forbids setting torch.backends' flags from then on.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return {op.name: op for op in op_db}, {info.module_cls: info for info in module_db}


def op_info(databases, name):
    return databases[0][f"nn.functional.{name}"]


def module_info(databases, name):
    return databases[1][MODULES[name]]


# Samples are drawn on the CPU, so that every device sees the same numbers.
def op_samples(databases, name, dtype):
    op = op_info(databases, name)
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        yield op.op, (sample.input, *sample.args), sample.kwargs


def module_samples(databases, name, dtype):
    def call(*args, **options):
        return MODULES[name](**options)(*args)

    info = module_info(databases, name)
    for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=True):
        yield call, sample.forward_input.args, sample.constructor_input.kwargs


@pytest.fixture(params=[op_samples, module_samples])
def samples(request, databases, device):
    def draw(name, dtype):
        torch.manual_seed(0)
        drawn = copied(list(request.param(databases, name, dtype)), device)
        assert drawn
        return drawn

    return draw


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_samples(samples, name, dtype):
    for function, args, kwargs in samples(name, dtype):
        assert_served_like_stock(with_gradients(function), *args, **kwargs)


@pytest.mark.parametrize("name", MODULES)
def test_noncontiguous_samples(samples, name):
    def spread(value):
        return torch.stack([value, value], -1)[..., 1] if torch.is_tensor(value) else value

    for function, args, kwargs in samples(name, torch.float32):
        strided_kwargs = {key: spread(value) for key, value in kwargs.items()}
        with served():
            actual = with_gradients(function)(*map(spread, args), **strided_kwargs)
        assert_agree(actual, exact(with_gradients(function), *args, **kwargs))


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("name", MODULES)
def test_derivatives_of_samples(samples, name, check):
    for function, args, kwargs in samples(name, torch.float64):

        def loss(*args, function=function, kwargs=kwargs):
            return function(*args, **kwargs)

        # A mean over samples that are all ignored is NaN, and has no finite differences.
        if exact(loss, *args).isfinite().all():
            with served():
                assert check(loss, args, fast_mode=True)


@pytest.mark.usefixtures("every_log_softmax")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3], ids=str)
def test_log_softmax(databases, device, dtype):
    op = databases[0]["log_softmax"]
    samples = [each for each in op.sample_inputs("cpu", dtype, True) if each.input.dim() > 0]
    assert samples
    for sample in samples:
        args = copied((sample.input, *sample.args), device)
        if args[0].numel() > 0:
            assert_served_like_stock(with_gradients(op.op), *args)


def test_error_inputs_of_functions(databases, device):
    ops = [op_info(databases, name) for name in MODULES]
    errors = [
        (op, error) for op in ops if op.error_inputs_func for error in op.error_inputs(device)
    ]
    assert errors
    for op, error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            op(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_error_inputs_of_modules(databases, device, dtype):
    def call(module, sample):
        options = sample.constructor_input
        return module(*options.args, **options.kwargs)(*sample.forward_input.args)

    infos = [module_info(databases, name) for name in MODULES]
    errors = [
        (info.module_cls, error.module_error_input)
        for info in infos
        if info.module_error_inputs_func
        for error in info.module_error_inputs_func(info, device, dtype, False, False)
    ]
    assert errors
    for module, sample in errors:
        assert_raises_like_stock(call, module, sample)
