"""Answers TRL's distillation and GKD trainers."""

import torch
from torch import Tensor

from .._losses.distillation import distillation_loss, linear_distillation_loss
from ._trl_internals import DivergenceRequest, GkdRequest
from ._trl_operands import head_of, obstacle_in


def serve_divergence(request: DivergenceRequest) -> tuple[Tensor, Tensor] | str:
    if obstacle := obstacle_in([*request[:6]], list(request[7:12])):
        return obstacle
    classes = request.vocab_size or len(request.student_weight)
    student, teacher = head_of(*request[0:3], classes), head_of(*request[3:6], classes)
    if isinstance(student, str) or isinstance(teacher, str):
        return student if isinstance(student, str) else str(teacher)
    needs_cast = student.needs_cast() or teacher.needs_cast()
    if needs_cast and student.hidden.dtype != teacher.hidden.dtype:
        return "a student and a teacher that need different casts"
    with student.casting(), teacher.casting():
        stats = linear_distillation_loss(
            student.hidden,
            student.weight,
            teacher.hidden.detach(),
            teacher.weight.detach(),
            linear_bias=student.bias,
            teacher_bias=None if teacher.bias is None else teacher.bias.detach(),
            logits_dtype=torch.float32,
            beta=request.beta,
            temperature=request.temperature,
            logit_scale=request.student_logit_scale,
            softcap=request.student_final_logit_softcapping,
            teacher_logit_scale=request.teacher_logit_scale,
            teacher_softcap=request.teacher_final_logit_softcapping,
            reduction="none",
            return_stats=True,
        )
    return stats.loss.float(), stats.entropy.detach().float()


def serve_gkd_loss(request: GkdRequest) -> Tensor | str:
    student, teacher, labels = request[:3]
    if request.num_items_in_batch is None and request.reduction not in ("batchmean", "sum"):
        return "a reduction over classes"
    if teacher.requires_grad and torch.is_grad_enabled():
        return "a teacher that requires grad"
    if teacher.shape != student.shape or (
        labels is not None and labels.shape != student.shape[:-1]
    ):
        return "shape"
    if obstacle := obstacle_in([student, teacher], [request.temperature]):
        return obstacle
    mask = None if labels is None else labels.to(student.device) != -100
    divisor = request.num_items_in_batch
    if divisor is None and request.reduction == "batchmean":
        divisor = max(len(student), 1) if mask is None else mask.sum().clamp(min=1)
    if isinstance(divisor, Tensor):
        divisor = divisor.to(student.device).reshape(())
    return distillation_loss(
        student,
        teacher,
        beta=request.beta,
        temperature=request.temperature,
        mask=mask,
        reduction="sum" if divisor is None else "mean",
        normalizer=divisor,
    )
