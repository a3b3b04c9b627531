// Model-written, as a first version would be: one thread for each element.

__global__ void transpose(const float* x, float* out, int rows, int columns) {
  const int column = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y * 8 + threadIdx.y;
  if (row < rows && column < columns) out[(size_t)column * rows + row] = x[(size_t)row * columns + column];
}
