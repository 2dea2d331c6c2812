// The challenge for WebGPU. reference.py defines the arithmetic.

struct Job {
  side: u32,
  inner_words: u32,
  row_words: u32, // of the matrix that `digest` reads
  key: u32,
  keys: vec4<u32>, // two for the left matrix, two for the right
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read_write> words: array<u32>;
@group(0) @binding(2) var<storage, read_write> digests: array<u32>;

const STEP = 16u;
var<workgroup> left: array<u32, 1024>;
var<workgroup> right: array<u32, 1024>;
var<workgroup> total: atomic<u32>;

fn mix32(word: u32) -> u32 {
  var x = word;
  x = (x ^ (x >> 16u)) * 0x7feb352du;
  x = (x ^ (x >> 15u)) * 0x846ca68bu;
  return x ^ (x >> 16u);
}

fn entry_word(keys: vec2<u32>, row: u32, at: u32) -> u32 {
  let x = ((row * job.inner_words + at) ^ keys.x) * 0x9e3779b9u;
  return mix32((x ^ (x >> 16u)) + keys.y);
}

fn entries(word: u32) -> vec4<i32> {
  return (vec4(bitcast<i32>(word)) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}

// A workgroup makes one 64 x 64 tile, and each of its 16 x 16 threads a 4 x 4 block of that.
// The factors are made as they are needed, and never stored.
fn block(tile: vec2<u32>, thread: vec2<u32>) -> array<vec4<i32>, 4> {
  var sums = array<vec4<i32>, 4>();
  for (var first = 0u; first < job.inner_words; first += STEP) {
    for (var n = thread.y * 16u + thread.x; n < 1024u; n += 256u) {
      left[n] = entry_word(job.keys.xy, tile.y * 64u + n % 64u, first + n / 64u);
      right[n] = entry_word(job.keys.zw, tile.x * 64u + n % 64u, first + n / 64u);
    }
    workgroupBarrier();
    for (var k = 0u; k < STEP; k++) {
      let at = k * 64u + thread.x * 4u;
      let b0 = entries(right[at]);
      let b1 = entries(right[at + 1u]);
      let b2 = entries(right[at + 2u]);
      let b3 = entries(right[at + 3u]);
      for (var row = 0u; row < 4u; row++) {
        let a = entries(left[k * 64u + thread.y * 4u + row]);
        sums[row] += vec4(dot(a, b0), dot(a, b1), dot(a, b2), dot(a, b3));
      }
    }
    workgroupBarrier();
  }
  return sums;
}

fn salted(word: u32, row: u32, column: u32) -> u32 {
  return mix32(word + (((row * 64u + column) * 0x9e3779b9u) ^ job.key));
}

fn publish(sum: u32, index: u32, thread: vec2<u32>) {
  if (thread.x == 0u && thread.y == 0u) {
    atomicStore(&total, 0u); // Mesa 22 does not clear workgroup memory
  }
  workgroupBarrier();
  atomicAdd(&total, sum);
  workgroupBarrier();
  if (thread.x == 0u && thread.y == 0u) {
    digests[index] = atomicLoad(&total);
  }
}

@compute @workgroup_size(16, 16)
fn multiply(@builtin(workgroup_id) tile: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
  var sums = block(tile.xy, thread.xy);
  var sum = 0u;
  for (var n = 0u; n < 16u; n++) {
    sum += salted(bitcast<u32>(sums[n / 4u][n % 4u]), thread.y * 4u + n / 4u, thread.x * 4u + n % 4u);
  }
  publish(sum, tile.y * (job.side / 64u) + tile.x, thread.xy);
}

@compute @workgroup_size(16, 16)
fn fill(@builtin(workgroup_id) tile: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
  var sums = block(tile.xy, thread.xy);
  for (var row = 0u; row < 4u; row++) {
    let bytes = (bitcast<vec4<u32>>(sums[row]) & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    let at = (tile.y * 64u + thread.y * 4u + row) * job.row_words + tile.x * 16u + thread.x;
    words[at] = bytes.x | bytes.y | bytes.z | bytes.w;
  }
}

@compute @workgroup_size(16, 16)
fn digest(@builtin(workgroup_id) tile: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
  var sum = 0u;
  for (var n = thread.y * 16u + thread.x; n < 4096u; n += 256u) {
    sum += salted(words[(tile.y * 64u + n / 64u) * job.row_words + tile.x * 64u + n % 64u], n / 64u, n % 64u);
  }
  publish(sum, tile.y * (job.row_words / 64u) + tile.x, thread.xy);
}
