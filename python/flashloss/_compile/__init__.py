"""What flashloss does inside torch.compile. None of it acts until the program uses the compiler."""

from .. import _stats
from .._imports import when_imported
from .torch_internals import put_build_in_cache_keys, uncompiled

when_imported("torch._inductor.codecache", put_build_in_cache_keys)
uncompiled(_stats.stats)
uncompiled(_stats.reset_stats)
