"""Why a head computes its logits, and what its user could change."""

from typing import NamedTuple


class Reason(NamedTuple):
    cause: str
    cure: str


_DIRECT_CALL = "Call flashloss.linear_cross_entropy or linear_log_probs on the hidden states."


def needed_by(operation: str) -> Reason:
    return Reason(
        f"{operation} needs their values",
        "Use a form that docs/fused-heads.md lists, or read the logits less often.",
    )


def of_device(obstacle: str) -> Reason:
    return Reason(obstacle, "docs/install.md says how to build flashloss for this device.")


READ_BY_A_KERNEL = needed_by("a custom Function or an extension")
RETURNED = Reason("a compiled model returns them", "Take the loss inside the compiled function.")
ITERATED = Reason("a compiled loop iterates over them", "Loop over logits.unbind().")
SCALED_BY_A_HOOK = Reason(
    "DeepSpeed scales their gradient", "Call the engine's backward, and not the loss's."
)
KEPT_IN_PART = Reason(
    "the program keeps them, or a part, that is smaller than the head's weight",
    "Release the logits before the head's next call.",
)
READ_AT_EVERY_STEP = Reason(
    "the program keeps reading the logits, so the head has stopped deferring them",
    "Use only the forms that docs/fused-heads.md lists.",
)
WIDE_PIECES = Reason(
    "the program takes a loss of each piece, which on so wide a head is slower than stock",
    "Take one loss of all tokens, or call flashloss.fuse_head to save the memory all the same.",
)
SMALL = Reason(
    "the batch has too few tokens to gain by it",
    "Nothing needs to change; flashloss.fuse_head fuses any size.",
)
FULLGRAPH = Reason(
    "a function with fullgraph=True holds only a part of the head and its loss",
    "Compile them together, or allow graph breaks.",
)
CHECKPOINT = Reason("a checkpoint holds the head", "Call flashloss.fuse_head on the model.")
NOT_LINEAR = Reason("the head does not call F.linear, as a quantised one does not", _DIRECT_CALL)
SUBCLASS = Reason(
    "the head's input or weight is a tensor subclass",
    "flashloss.distributed serves a head that is sharded by class.",
)
TRANSFORM = Reason("a torch.func transform or forward-mode differentiation is active", _DIRECT_CALL)
CAPTURE = Reason("a CUDA graph is being captured", _DIRECT_CALL)
NEVER_CALLED = Reason(
    "the model's forward never calls its head",
    "TRL's trainers need flashloss.integrations.trl.enable(), and Liger needs "
    "fused_linear_cross_entropy=False.",
)
