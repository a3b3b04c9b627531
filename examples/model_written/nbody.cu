// Burnish region: whole
// Idea: an all-pairs term that is antisymmetric need be worked out once for each pair, and added to both ends
// Model-written, for workloads/ops/nbody.py.

constexpr int OWN = 8;  // bodies for each lane
constexpr int TILE = 32 * OWN;
constexpr int WARPS = 4;
constexpr int UNROLL = 2;

__device__ float4 body(const float* position, const float* mass, int index, int bodies) {
  if (index >= bodies) return make_float4(0, 0, 0, 0);
  return make_float4(position[3 * index], position[3 * index + 1], position[3 * index + 2], mass[index]);
}

__device__ void put(float* partial, int tile, int index, int bodies, float3 value) {
  if (index >= bodies) return;
  float* place = partial + ((size_t)tile * bodies + index) * 3;
  place[0] = value.x, place[1] = value.y, place[2] = value.z;
}

// A warp takes one pair of tiles. partial[t, i] is the pull of tile t on body i.
__global__ void __launch_bounds__(32 * WARPS) pairs(const float* position, const float* mass, float* partial, int bodies) {
  __shared__ float4 visitors[WARPS][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, tiles = (bodies + TILE - 1) / TILE;
  const int pair = blockIdx.x * WARPS + warp;
  if (pair >= tiles * (tiles + 1) / 2) return;
  const int mine = pair % tiles, theirs = (mine + pair / tiles) % tiles;

  float4 own[OWN];
  float3 pulls[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    own[i] = body(position, mass, mine * TILE + 32 * i + lane, bodies);
    pulls[i] = make_float3(0, 0, 0);
  }
#pragma unroll 1
  for (int start = theirs * TILE; start < (theirs + 1) * TILE; start += 32) {
    __syncwarp();
    visitors[warp][lane] = body(position, mass, start + lane, bodies);
    __syncwarp();
    float3 pull[OWN] = {};  // short sums round less
    float3 back = {};       // the pull on a visitor, which goes round the warp with it
#pragma unroll UNROLL
    for (int step = 0; step < 32; step++) {
      const float4 other = visitors[warp][(lane + step) % 32];
      float3 push = {};
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const float x = other.x - own[i].x, y = other.y - own[i].y, z = other.z - own[i].z;
        float inverse;
        asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaf(x, x, fmaf(y, y, fmaf(z, z, 1e-2f)))));
        const float cube = inverse * inverse * inverse, there = cube * other.w, here = cube * own[i].w;
        pull[i].x += there * x, pull[i].y += there * y, pull[i].z += there * z;
        push.x += here * x, push.y += here * y, push.z += here * z;
      }
      back.x = __shfl_sync(~0u, back.x - push.x, lane + 1);
      back.y = __shfl_sync(~0u, back.y - push.y, lane + 1);
      back.z = __shfl_sync(~0u, back.z - push.z, lane + 1);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) pulls[i].x += pull[i].x, pulls[i].y += pull[i].y, pulls[i].z += pull[i].z;
    if (mine != theirs) put(partial, mine, start + lane, bodies, back);
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) put(partial, theirs, mine * TILE + 32 * i + lane, bodies, pulls[i]);
}

__global__ void total(const float* partial, float* out, int tiles, int size) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= size) return;
  double sum = 0;
#pragma unroll 16
  for (int tile = 0; tile < tiles; tile++) sum += partial[(size_t)tile * size + index];
  out[index] = sum;
}
