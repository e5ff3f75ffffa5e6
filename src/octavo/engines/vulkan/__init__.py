"""The Vulkan engine: WGSL shaders, generated from a Program and run through wgpu."""
