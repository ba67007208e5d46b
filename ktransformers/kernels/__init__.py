"""The Python face of the native kernels, and the choice of devices."""
