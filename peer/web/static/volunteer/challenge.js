// The GPU challenge, in the same WGSL as the wgpu backend.

import { compile, dispatch, empty, holding, read } from "./gpu.js";

const TILE = 64;
const code = await (await fetch("challenge.wgsl")).text();
const [multiplying, filling, digesting] = await Promise.all(["multiply", "fill", "digest"].map((name) => compile(code, name)));
let kept = { side: 0, matrices: [] };

const job = (side, inner, keys) => holding(Uint32Array.of(side, inner / 4, side / 4, ...keys).buffer);

async function digests(parts) {
  const bytes = await read(parts);
  return { outputs: [{ name: "digests", type: "uint8", shape: [bytes.byteLength] }], buffers: [bytes] };
}

export function multiply({ side, inner, rounds }) {
  const parts = rounds.map(() => empty((4 * side * side) / TILE ** 2));
  rounds.forEach((keys, n) => dispatch(multiplying, { 0: job(side, inner, keys), 2: parts[n] }, [side / TILE, side / TILE]));
  return digests(parts);
}

export function fill({ side, inner, rounds }) {
  kept = { side, matrices: rounds.map(() => empty(side * side)) };
  rounds.forEach((keys, n) => dispatch(filling, { 0: job(side, inner, keys), 1: kept.matrices[n] }, [side / TILE, side / TILE]));
  return sweep({ key: 0 });
}

export function sweep({ key }) {
  const { side, matrices } = kept;
  const parts = matrices.map(() => empty((side * side) / TILE ** 2));
  matrices.forEach((words, n) => dispatch(digesting, { 0: job(side, 0, [key, 0, 0, 0, 0]), 1: words, 2: parts[n] }, [side / 4 / TILE, side / TILE]));
  return digests(parts);
}
