"""What pip and CMake need to know about the torch and the CUDA compiler on this machine."""
