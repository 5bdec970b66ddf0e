# The build writes the module itself.
VERSION: str
TORCH_VERSION: str
