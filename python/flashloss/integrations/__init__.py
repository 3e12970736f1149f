"""Adapters for other libraries. Importing one does not import its library."""

from . import transformers, trl

__all__ = ["transformers", "trl"]
