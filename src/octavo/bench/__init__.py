"""The benchmarks behind `octavo bench`."""
