"""Folds a head, and what follows it, into the loss. README.md explains how."""
