// One block of 256 threads for each row. rmsnorm.toml says how to launch it.

__global__ void rmsnorm(const float* x, const float* weight, float* out, int width) {
  __shared__ float partial[8];
  x += (size_t)blockIdx.x * width;
  out += (size_t)blockIdx.x * width;

  float squares = 0.0f;
  for (int column = threadIdx.x; column < width; column += blockDim.x) squares += x[column] * x[column];
  for (int lanes = 16; lanes > 0; lanes /= 2) squares += __shfl_xor_sync(0xffffffff, squares, lanes);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = squares;
  __syncthreads();

  squares = 0.0f;
  for (int warp = 0; warp < 8; warp++) squares += partial[warp];
  const float scale = rsqrtf(squares / width + 1e-6f);
  for (int column = threadIdx.x; column < width; column += blockDim.x) out[column] = x[column] * scale * weight[column];
}
