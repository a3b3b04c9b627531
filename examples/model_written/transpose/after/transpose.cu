// Model-written. A tile turns in shared memory, so that both the loads and the stores are contiguous.

constexpr int TILE = 32;

__global__ void transpose(const float* x, float* out, int rows, int columns) {
  __shared__ float tile[TILE][TILE + 1];  // the spare column keeps a column's elements in different banks
  const int left = blockIdx.x * TILE, top = blockIdx.y * TILE;
#pragma unroll
  for (int step = 0; step < TILE; step += 8)
#pragma unroll
    for (int lane = 0; lane < TILE; lane += 32) {
      const int i = step + threadIdx.y, j = lane + threadIdx.x;
      if (top + i < rows && left + j < columns) tile[i][j] = x[(size_t)(top + i) * columns + left + j];
    }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < TILE; step += 8)
#pragma unroll
    for (int lane = 0; lane < TILE; lane += 32) {
      const int j = step + threadIdx.y, i = lane + threadIdx.x;
      if (top + i < rows && left + j < columns) out[(size_t)(left + j) * rows + top + i] = tile[i][j];
    }
}
