"""The kernels that models call, and the records that they take."""
