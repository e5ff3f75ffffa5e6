"""The torch-free form of a model: steps over plain arrays, its verifier and its file."""
