"""Float models by name: from a hub or its folder, from a .pt2 file, or from a function."""
