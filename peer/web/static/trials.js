import { useEffect, useMemo, useState } from "preact/hooks";
import { duration, figure } from "/format.js";
import { useData } from "/live.js";
import { Log } from "/log.js";
import { isImage, Thumbnail } from "/outputs.js";
import { Badge, Card, html, Loaded, Table } from "/widgets.js";

const MOST_COLUMNS = 20;

function Results({ job, trials, choose }) {
  const columns = useMemo(() => {
    const named = (part) =>
      [...new Set(trials.flatMap((trial) => Object.keys(trial[part])))].slice(0, MOST_COLUMNS).map((name) => {
        const by = (trial) => (Object.hasOwn(trial[part], name) ? trial[part][name] : null);
        const number = trials.every((trial) => Number.isFinite(Number(by(trial))));
        const pictured = (trial) => part === "metrics" && job.ended_ms && isImage(by(trial));
        const show = (trial) => (pictured(trial) ? html`<${Thumbnail} job=${job.id} path="${trial.folder}/${by(trial)}" name=${by(trial)} />` : figure(by(trial)).slice(0, 80));
        return { name: part === "metrics" && Object.hasOwn(trials[0].params, name) ? `metric.${name}` : name, by, show, number };
      });
    const link = (trial) => (trial.ran_ms == null ? trial.trial : html`<button class="link" aria-label="Log of trial ${trial.trial}" onClick=${() => choose(trial.trial)}>${trial.trial}</button>`);
    return [
      { name: "Trial", by: (trial) => trial.trial, show: link },
      ...named("params"),
      { name: "State", by: (trial) => trial.state, show: (trial) => html`<${Badge} state=${trial.state} /> <small>${trial.reason}</small>` },
      ...named("metrics"),
      { name: "Time", by: (trial) => trial.ran_ms, show: (trial) => trial.ran_ms != null && duration(trial.ran_ms), number: true },
    ];
  }, [trials, job.ended_ms]);
  return html`<${Table} columns=${columns} rows=${trials} rowKey=${(trial) => trial.trial} pageRows=${25} />`;
}

export function Trials({ job }) {
  const [[chosen, choose], [count, setCount]] = [useState(), useState(0)];
  const source = useData(`/v1/sweeps/${job.id}`, { gapMs: 500 + count / 2 }); // a large table is slow to make
  useEffect(() => void source.reload(), [job]);
  useEffect(() => setCount(source.data?.trials.length ?? 0), [source.data]);
  return html`<${Card} title="Trials"><${Loaded} source=${source}>${({ trials }) => html`<${Results} job=${job} trials=${trials} choose=${choose} />`}<//><//>
    ${chosen && html`<${Card} title="Log of trial ${chosen}"><${Log} key=${chosen} path="/v1/sweeps/${job.id}/trials/${chosen}/log" /><//>`}`;
}
