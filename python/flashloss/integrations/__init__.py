"""Adapters for other libraries.

The two switches do not import their libraries. The modules `axolotl`, `megatron` and `torchtitan`
plug into a framework's own hook, and a program that uses one imports it by name.
"""

from . import transformers, trl

__all__ = ["transformers", "trl"]
