// What the challenge and buyers' kernels both ask of the device.

const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
export const device = await adapter.requestDevice();
device.lost.then(() => postMessage({ lost: true }));

const { STORAGE, UNIFORM, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;

export const empty = (size) => device.createBuffer({ size, usage: STORAGE | COPY_SRC });

// It can be bound as storage or as a uniform, whichever the kernel declares.
export function holding(bytes) {
  const buffer = device.createBuffer({ size: Math.max(Math.ceil(bytes.byteLength / 4) * 4, 4), usage: STORAGE | UNIFORM, mappedAtCreation: true });
  new Uint8Array(buffer.getMappedRange()).set(new Uint8Array(bytes));
  buffer.unmap();
  return buffer;
}

export async function compile(code, entryPoint) {
  const module = device.createShaderModule({ code });
  const fault = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
  if (fault) throw new Error(`line ${fault.lineNum}: ${fault.message}`);
  return device.createComputePipelineAsync({ layout: "auto", compute: { module, entryPoint } });
}

// `buffers` is by binding.
export function dispatch(pipeline, buffers, groups) {
  const entries = Object.entries(buffers).map(([binding, buffer]) => ({ binding: Number(binding), resource: { buffer } }));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
  pass.dispatchWorkgroups(...groups);
  pass.end();
  device.queue.submit([encoder.finish()]);
}

// All of them, end to end.
export async function read(buffers) {
  const staging = device.createBuffer({ size: buffers.reduce((sum, { size }) => sum + size, 0), usage: MAP_READ | COPY_DST });
  const encoder = device.createCommandEncoder();
  buffers.reduce((at, buffer) => (encoder.copyBufferToBuffer(buffer, 0, staging, at, buffer.size), at + buffer.size), 0);
  device.queue.submit([encoder.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  const bytes = staging.getMappedRange().slice(0);
  for (const buffer of [staging, ...buffers]) buffer.destroy();
  return bytes;
}
