"""Turns codegen.yaml into flashloss's C++ declarations and registration."""
