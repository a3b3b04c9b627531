// Burnish region: whole
// Idea: with few features, plain fp32 multiply-adds on queries held in registers keep every bit, and store no pair
// Model-written, for workloads/spellings/kernel_regression.py.

constexpr int FEATURES = 23, OUTPUTS = 19, ROW = 44;  // a point is its features, its squared norm, its weights and padding
constexpr int OWN = 4;                                // queries for each thread
constexpr int THREADS = 128;
constexpr int SPLITS = 13;
constexpr int STAGED = 128;  // points in shared memory

__global__ void __launch_bounds__(THREADS)
predict(const float* x, const float* norms, const float4* points, float* partial, int queries, int count) {
  __shared__ float4 staged[STAGED * ROW / 4];
  float twice[OWN][FEATURES], norm[OWN], sum[OWN][OUTPUTS] = {};
  const int first = blockIdx.x * THREADS * OWN + threadIdx.x;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int query = min(first + i * THREADS, queries - 1);
    norm[i] = norms[query];
#pragma unroll
    for (int k = 0; k < FEATURES; k++) twice[i][k] = 2 * x[query * FEATURES + k];
  }
  const int share = (count + SPLITS - 1) / SPLITS, begin = blockIdx.y * share, end = min(count, begin + share);
  for (int start = begin; start < end; start += STAGED) {
    const int here = min(STAGED, end - start);
    __syncthreads();
    for (int n = threadIdx.x; n < here * ROW / 4; n += THREADS) staged[n] = points[start * (ROW / 4) + n];
    __syncthreads();
#pragma unroll 1
    for (int j = 0; j < here; j++) {
      float point[ROW];
#pragma unroll
      for (int k = 0; k < ROW; k += 4) {
        const float4 four = staged[j * (ROW / 4) + k / 4];
        point[k] = four.x, point[k + 1] = four.y, point[k + 2] = four.z, point[k + 3] = four.w;
      }
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        float dot = 0;
#pragma unroll
        for (int k = 0; k < FEATURES; k++) dot = fmaf(twice[i][k], point[k], dot);
        const float nearness = exp2f((norm[i] + point[FEATURES] - dot) * (float)(-1.4426950408889634 / 40));
#pragma unroll
        for (int k = 0; k < OUTPUTS; k++) sum[i][k] = fmaf(nearness, point[FEATURES + 1 + k], sum[i][k]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int query = first + i * THREADS;
#pragma unroll
    for (int k = 0; k < OUTPUTS; k++)
      if (query < queries) partial[((size_t)blockIdx.y * OUTPUTS + k) * queries + query] = sum[i][k];
  }
}
