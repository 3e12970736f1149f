"""What the benchmark runs: each workload knows its inputs, contenders and exact result."""
