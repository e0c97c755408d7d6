"""The portable back end: WGSL shaders, run through wgpu on Vulkan, Metal, DirectX 12 or OpenGL ES."""
