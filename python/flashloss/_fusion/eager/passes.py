"""Runs the head on the tokens of a `Form`, and remembers the statistics that come with that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._losses.results import CrossEntropyStats
from ..rules.formula import NO_IGNORE_INDEX, Formula
from ..rules.steps import are_same, lay_out
from .form import Form, rows_of
from .head_call import HeadCall, may_wait_for
from .shared_backward import SharedBackward


class _Statistics(NamedTuple):
    """Those of the tokens after `layout`. An ignored token has none, and an argmax of -1."""

    layout: tuple[Any, ...]
    values: dict[str, Tensor]
    is_complete: bool
    has_gradient: bool

    def detached(self) -> "_Statistics":
        values = {name: each.detach() for name, each in self.values.items()}
        return _Statistics(self.layout, values, self.is_complete, False)


def cross_entropy(
    call: HeadCall, form: Form, target: Tensor, options: dict[str, Any], wants_stats: bool
) -> Any:
    """`linear_cross_entropy` of the form's logits, with its statistics if it `wants_stats`."""
    whole = form.whole()
    formula = form.formula(whole)
    is_by_token = options.get("reduction") == "none"
    has_stats = wants_stats or call.expects_statistics
    is_plain = options.get("sample_weight") is None and not _has_gradient(options.get("normalizer"))
    follows_statistic = is_by_token and bool(form.head.shared_backwards)
    if (
        is_plain
        and not _has_gradient(options.get("weight"))
        and _shares(call, form, whole, follows_statistic)
    ):
        result, has_stats = _shared_cross_entropy(form, whole, target, options), True
    else:
        more = call.keywords_for_tokens(formula) if is_by_token else {}
        result = formula.head_loss(target, return_stats=has_stats, **options, **more)
    if has_stats:
        is_complete = options.get("ignore_index") == NO_IGNORE_INDEX
        _remember(form, form.layout, result._asdict(), is_complete)
    return result.loss if has_stats and not wants_stats else result


def log_probs(call: HeadCall, form: Form, index: Tensor) -> Tensor:
    """`linear_log_probs` of the form's logits, for an `index` of shape (*tokens, K)."""
    whole = form.whole()
    formula = form.formula(whole)
    if not _shares(call, form, whole, False):
        return formula.head_log_probs(index, **call.keywords_for_tokens(formula))
    with torch.no_grad():
        values = formula.head_log_probs(index)
    rows = rows_of(form.layout, whole.input)
    shared = _shared_backward(form, whole, {}, index.shape[-1], rows)
    shared.pick(rows, index)
    return values + shared.zeros[0][rows]


def statistic(call: HeadCall, form: Form, name: str) -> Tensor:
    """Each token's "lse", "entropy" or "argmax". The head runs only for tokens that lack them."""
    call.note_statistic()
    needs_gradient = torch.is_grad_enabled() and name != "argmax"
    known = [each for each in form.head.statistics if each.has_gradient or not needs_gradient]
    for layout, values, is_complete, _ in known:
        if is_complete and are_same(layout, form.layout[: len(layout)]):
            return lay_out(values[name].unsqueeze(-1), *form.layout[len(layout) :]).squeeze(-1)
    with torch.set_grad_enabled(needs_gradient):
        _complete_statistics(call, form, known)
    return statistic(call, form, name)


def trains_weight(formula: Formula) -> bool:
    return _has_gradient(formula.weight)


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _shares(call: HeadCall, form: Form, whole: Formula, is_wanted: bool) -> bool:
    is_wanted = is_wanted or (form.is_piece and trains_weight(whole))
    return is_wanted and torch.is_grad_enabled() and call.shares_backward()


def _remember(form: Form, layout: Any, results: dict[str, Tensor], is_complete: bool) -> None:
    values = {name: results[name] for name in ("lse", "entropy", "argmax")}
    form.head.statistics.append(_Statistics(layout, values, is_complete, torch.is_grad_enabled()))


def _shared_backward(
    form: Form, whole: Formula, options: dict[str, Any], picks: int | None, rows: Tensor | None
) -> SharedBackward:
    for shared in form.head.shared_backwards:
        if shared.takes(options, picks, rows):
            return shared
    copies = {
        name: each.clone() if isinstance(each, Tensor) else each for name, each in options.items()
    }
    form.head.shared_backwards.append(SharedBackward(whole, copies, picks))
    return form.head.shared_backwards[-1]


def _shared_cross_entropy(
    form: Form, whole: Formula, target: Tensor, options: dict[str, Any]
) -> CrossEntropyStats:
    own = {name: options.get(name) for name in ("weight", "label_smoothing", "z_loss")}
    own = {name: each for name, each in own.items() if isinstance(each, Tensor) or each}
    with torch.no_grad():
        keywords = own | {"ignore_index": options["ignore_index"], "reduction": "none"}
        *values, argmax = form.formula(whole).head_loss(target, return_stats=True, **keywords)
    rows, is_kept = rows_of(form.layout, whole.input), argmax >= 0
    shared = _shared_backward(form, whole, own, None, rows)
    shared.pick(rows, target.long().where(is_kept, -1))
    # An ignored token passes on no upstream gradient, not even the infinite one of an empty mean.
    loss, logprob, lse, entropy = (
        value + zeros[rows].where(is_kept, 0)
        for value, zeros in zip(values, shared.zeros, strict=True)
    )
    if options["reduction"] != "none":
        loss = loss.sum()
    if options["reduction"] == "mean":
        divisor = options.get("normalizer")
        if divisor is None:
            weight = own.get("weight")
            divisor = (
                is_kept.sum()
                if weight is None
                else weight[target[is_kept].long()].sum(dtype=loss.dtype)
            )
        loss = (loss / divisor).to(loss.dtype)
    return CrossEntropyStats(loss, logprob, lse, entropy, argmax)


def _complete_statistics(call: HeadCall, form: Form, known: list[_Statistics]) -> None:
    """Remembers the form's statistics. The second time it takes all tokens, as more will come."""
    whole = form.whole()
    hidden, flat = whole.input, whole._replace(input=whole.input.flatten(0, -2))
    form.head.statistics_passes += 1
    layout = form.layout if form.head.statistics_passes == 1 else ()
    rows = rows_of(layout, hidden)
    argmax = rows.new_full(flat.input.shape[:1], -1)
    zeros = torch.zeros_like(argmax, dtype=flat.folded.bias_dtype())
    table = {"lse": zeros, "entropy": zeros, "argmax": argmax}

    def fill(table: dict[str, Tensor], at: Tensor, values: dict[str, Tensor]) -> dict[str, Tensor]:
        is_new = table["argmax"][at] < 0
        return {
            n: each.index_put((at,), values[n].where(is_new, each[at])) for n, each in table.items()
        }

    for earlier in known:
        table = fill(table, rows_of(earlier.layout, hidden), earlier.values)
    is_missing = torch.zeros_like(argmax, dtype=torch.bool).index_put(
        (rows,), table["argmax"][rows] < 0
    )
    may_wait = not torch.compiler.is_compiling() and may_wait_for(hidden.device)
    if not (known and may_wait) or is_missing.any():
        is_shared = any(map(_has_gradient, flat[1:])) and call.shares_backward()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_shared):
            target = is_missing.long() - 1
            values = flat.head_loss(
                target, ignore_index=-1, reduction="none", return_stats=True
            )._asdict()
        if is_shared:
            shared = _shared_backward(form, flat, {}, None, None)
            for name, zeros in zip(("lse", "entropy"), shared.zeros[2:], strict=True):
                values[name] = values[name] + zeros
        table = {name: values[name].where(is_missing, each) for name, each in table.items()}
    _remember(form, layout, {name: each[rows] for name, each in table.items()}, is_complete=True)
