"""The native library, and the state that the whole process shares."""
