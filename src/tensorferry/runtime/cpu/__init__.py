"""What speeds up any model on a CPU, plain or optimized. It imports nothing else of the runtime."""
