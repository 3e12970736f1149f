"""Adapters for other libraries. Importing one does not import its library."""

from . import transformers

__all__ = ["transformers"]
