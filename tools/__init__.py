"""Build-time code. This file keeps an installed package named tools from shadowing it."""
