import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { html } from "/widgets.js";

const [HEIGHT, LEAST_S] = [180, 10];
const COLOURS = ["#6366f1", "#0d9488", "#d97706", "#db2777", "#0284c7", "#65a30d", "#9333ea", "#dc2626"];
const INK = { stroke: "#7b8496", grid: { stroke: "#7b849622", width: 1 }, ticks: { show: false } };

// Each of `series` has a name, and points of [seconds since 1970, value].
export function Chart({ series, format, most, bars, label }) {
  const [box, plot] = [useRef(), useRef()];
  const data = uPlot.join(series.map(({ points }) => [points.map(([at]) => at), points.map(([, value]) => value)]));
  useEffect(() => {
    const line = ({ name }, n) => ({
      label: name,
      stroke: COLOURS[n % COLOURS.length],
      fill: series.length === 1 ? `${COLOURS[0]}${bars ? "" : "22"}` : undefined,
      width: 2,
      spanGaps: true,
      value: (_, value) => (value == null ? "" : format(value)),
      ...(data[0].length < 2 * series.length && { points: { show: true } }),
      ...(bars && { paths: uPlot.paths.bars({ size: [0.7, 40] }), points: { show: false }, width: 0 }),
    });
    const options = {
      width: box.current.clientWidth,
      height: HEIGHT,
      series: [{}, ...series.map(line)],
      scales: {
        x: { range: ({ data: [times] }) => [Math.min(times[0], times.at(-1) - LEAST_S), times.at(-1)] },
        y: { range: (_, least, highest) => [0, most ?? (highest * 1.1 || 1e6)] },
      },
      axes: [{ ...INK, grid: { show: false }, space: 80 }, { ...INK, size: 76, values: (_, ticks) => ticks.map(format) }],
      cursor: { y: false },
    };
    plot.current = new uPlot(options, data, box.current);
    const watcher = new ResizeObserver(([{ contentRect }]) => plot.current.setSize({ width: contentRect.width, height: HEIGHT }));
    watcher.observe(box.current);
    return () => {
      watcher.disconnect();
      plot.current.destroy();
    };
  }, [series.map(({ name }) => name).join()]);
  useEffect(() => plot.current.setData(data));
  return html`<div class="chart" role="img" aria-label=${label} ref=${box}></div>`;
}
