"""The benchmark behind `python -m flashloss.bench`. Its modules are private."""
