"""The losses as functions. Checks, autograd and arithmetic are all in `torch.ops.flashloss`."""
