import { useState } from "preact/hooks";
import { call, request } from "/api.js";
import { bytes, counted, gpuName, shortId, sum, usdc } from "/format.js";
import { BLANK, Field, FIELDS, specOf, textOf } from "/job_form.js";
import { useData, useNews, useSettled } from "/live.js";
import { Badge, Card, Empty, Heading, html, Problem, Simulated, Stats, Table, useAction } from "/widgets.js";

const PART_BYTES = 8 * 2 ** 20;
const UPLOADS_AT_ONCE = 3;
const MAIN_FIELDS = ["gpu", "image", "budget", "timeout_ms"]; // the others are under "More"

// Enter submits, as in a shell. With Shift, or after a backslash, it starts another line of the script.
function submitOnEnter(event) {
  const { value, selectionStart, form } = event.target;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || value[selectionStart - 1] === "\\") return;
  event.preventDefault();
  form.requestSubmit();
}

// A folder's own name is dropped, so that its contents become the working directory.
const pathOf = (file) => file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name;

async function upload(id, files, show) {
  if (!files.length) return;
  // The agent knows the rules, so it is asked by name first, and what they leave out never leaves this machine.
  const rules = files.filter(({ name }) => [".gitignore", ".meshignore"].includes(name));
  await send(id, rules, () => {});
  const wanted = new Set(await call(`/v1/uploads/${id}/names`, { json: files.map(pathOf) }));
  await send(id, files.filter((file) => wanted.has(pathOf(file))), show);
}

async function send(id, files, show) {
  const waiting = files.values();
  let sent = 0;
  const work = async () => {
    for (const file of waiting) {
      for (let offset = 0; offset === 0 || offset < file.size; offset += PART_BYTES) {
        const body = file.slice(offset, offset + PART_BYTES);
        await request(`/v1/uploads/${id}/file?${new URLSearchParams({ path: pathOf(file), offset })}`, { method: "PUT", body });
        show((sent += body.size));
      }
    }
  };
  await Promise.all(Array.from({ length: UPLOADS_AT_ONCE }, work));
}

const BIDS = [
  { name: "Host", show: (bid) => html`<span class="mono">${shortId(bid.provider)}</span>` },
  { name: "GPUs", show: (bid) => bid.gpu_model && html`${bid.gpu_count} × ${gpuName(bid)}<${Simulated} gpu=${bid} />` },
  { name: "Price", show: (bid) => usdc(bid.price), number: true },
  { name: "Result", show: (bid) => (bid.wins ? html`<${Badge} tone="good">wins<//>` : html`<small>${bid.reason}</small>`) },
];

function Quote({ form }) {
  let json, mistake;
  try {
    json = specOf(form);
  } catch (error) {
    mistake = error;
  }
  const source = useData(json && "/v1/quotes/job", { json });
  useNews("market", source.reload);
  const [quote, error] = [source.data, mistake ?? source.error];
  if (error) return html`<${Problem} error=${error} />`;
  if (!quote) return html`<p class="empty" aria-busy="true">Asking the hosts…</p>`;
  return html`${quote.problem
    ? html`<${Empty} title=${quote.would_run ? "It would wait" : "It could not run"}>${quote.problem}<//>`
    : html`<${Stats}
        items=${[
          ["An hour", usdc(quote.hourly_cost)],
          quote.likely_cost != null && ["Likely", usdc(quote.likely_cost), "as before"],
          ["At most", quote.max_cost == null ? "no limit" : usdc(quote.max_cost)],
        ]}
      />`}
    <${Table} columns=${BIDS} rows=${[...quote.bids, ...quote.turned_down]} pageRows=${8} />`;
}

let draft = BLANK; // for a visit to another page

export function Submit({ me }) {
  const [form, setForm] = useState(draft);
  draft = form;
  const [files, setFiles] = useState([]);
  const [sent, setSent] = useState(null);
  const size = sum(files, (file) => file.size);
  const submit = useAction(async () => {
    const [spec, id] = [specOf(form), crypto.randomUUID().replaceAll("-", "").slice(-12)];
    if (!form.command.trim() && !form.image.trim()) throw new Error("Give the command to run, or an image that has its own.");
    const quote = await call("/v1/quotes/job", { json: spec });
    if (!quote.would_run) throw new Error(quote.problem);
    await upload(id, files, setSent).finally(() => setSent(null));
    await call("/v1/jobs", { json: { ...spec, id, uploaded: files.length > 0, collect_changes: true } });
    setForm(BLANK);
    location.hash = `#/jobs/${id}`;
  });
  const placeholders = { image: "The host's default", budget: me.credit ? "Your remaining credit" : "Not set" };
  const show = (option) => html`<${Field} option=${option} form=${form} placeholder=${placeholders[option.field]} />`;
  const isMain = ({ field }) => MAIN_FIELDS.includes(field);
  const add = ({ target }) => {
    const chosen = [...files, ...target.files].filter((file) => !pathOf(file).split("/").includes(".git"));
    setFiles([...new Map(chosen.map((file) => [pathOf(file), file])).values()]);
    target.value = "";
  };
  return html`<${Heading} title="New job" about="Hosts bid for it, and the best one runs it. You pay by the second." />
    <div class="halves">
      <${Card} title="Job">
        <form class="body" onSubmit=${submit.run} onInput=${({ target }) => target.name && setForm({ ...form, [target.name]: textOf(target) })}>
          <label>
            Command
            <textarea name="command" class="mono" placeholder="python train.py" autocapitalize="off" spellcheck=${false}
              rows=${Math.max(form.command.split("\n").length, 2)} value=${form.command} onKeyDown=${submitOnEnter}></textarea>
          </label>
          <div class="pair">
            ${FIELDS.filter(isMain).map(show)}
            <label>Files <input type="file" multiple onChange=${add} /></label>
            <label>Or a folder <input type="file" webkitdirectory onChange=${add} /></label>
          </div>
          ${files.length > 0 &&
          html`<p class="chosen">
            ${counted(files.length, "file")}, ${bytes(size)}: ${files.slice(0, 5).map(pathOf).join(", ")}${files.length > 5 && "…"}
            <small>Credentials, and what .gitignore lists, are left out.</small>
            <button type="button" class="quiet" onClick=${() => setFiles([])}>Clear</button>
          </p>`}
          <details>
            <summary>More</summary>
            <div class="pair">${FIELDS.filter((option) => !isMain(option)).map(show)}</div>
          </details>
          <${Problem} error=${submit.error} />
          ${sent != null && html`<progress value=${sent} max=${size} aria-label="Upload" />`}
          <button aria-busy=${submit.busy}>Submit job</button>
        </form>
      <//>
      <${Card} title="Live quote"><div aria-live="polite"><${Quote} form=${useSettled({ ...form, env: "" }, 400)} /></div><//>
    </div>`;
}
