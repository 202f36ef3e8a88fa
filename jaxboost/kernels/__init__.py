"""What XLA does badly, in pure JAX (`reference`), in C++ (`native`) and in CUDA (`cuda`)."""
