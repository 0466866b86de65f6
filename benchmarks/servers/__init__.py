"""The processes that the benchmarks start, beside the commands of stepwire itself."""
