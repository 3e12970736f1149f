"""Reads the build's switches."""

CPU_ONLY_HINT = "FLASHLOSS_CUDA=0 builds for the CPU alone"


def is_on(name: str, value: str) -> bool:
    """Each is on unless it is set. Quotes arrive from env files, which no shell has unwrapped."""
    word = value.strip("'\" \t\r\n").lower()
    if word in ("0", "false", "f", "no", "n", "off"):
        return False
    if word in ("", "1", "true", "t", "yes", "y", "on"):
        return True
    raise SystemExit(f"{name} is {value!r}, but must be 0 or 1, false or true, or off or on")
