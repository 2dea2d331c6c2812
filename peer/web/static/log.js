// A log of any length: all of its lines are kept as text, and only those in view are drawn.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { frames } from "/api.js";
import { bytes, counted } from "/format.js";
import { sleep, useStream } from "/live.js";
import { html, Problem } from "/widgets.js";

const [STDOUT, STDERR, EVENT] = [1, 2, 3];
const [ROW_PX, ROWS_DRAWN, LINE_CHARS] = [16, 60, 4000];
const MOST_LINES = 1_050_000; // a browser's tallest element is 17 million pixels
const TAIL_BYTES = 128 * 2 ** 20;
const WORK_MS = 20; // at a stretch, so that the page stays alive while a long log loads
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|.)/g;

// As a terminal leaves it: a carriage return starts the line again.
const lastState = (line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1);

class Lines {
  texts = [];
  kinds = [];
  dropped = 0;
  skippedBytes = 0;
  #decoders = { [STDOUT]: new TextDecoder(), [STDERR]: new TextDecoder() };
  #open = {}; // for each stream, where its unfinished line is

  take(kind, data) {
    if (kind === EVENT) return this.#hear(JSON.parse(new TextDecoder().decode(data)));
    const pieces = this.#decoders[kind]?.decode(data, { stream: true }).split("\n") ?? [];
    pieces.forEach((piece, n) => {
      const at = this.#open[kind] ?? (piece || n < pieces.length - 1 ? this.#add("", kind) : undefined);
      if (at !== undefined) this.texts[at] = lastState(this.texts[at] + piece).slice(0, LINE_CHARS);
      this.#open[kind] = n < pieces.length - 1 ? undefined : at;
    });
    if (this.texts.length > MOST_LINES) this.#drop(MOST_LINES / 21);
  }

  #add(text, kind) {
    this.kinds.push(kind);
    return this.texts.push(text) - 1;
  }

  #hear({ event, message, bytes: skipped }) {
    if (event === "skipped") this.skippedBytes = skipped;
    if (event === "ended") this.ended = true;
    if (message) this.#add(message, EVENT);
  }

  #drop(count) {
    this.texts.splice(0, count);
    this.kinds.splice(0, count);
    this.dropped += count;
    for (const kind in this.#open) this.#open[kind] = this.#open[kind] >= count ? this.#open[kind] - count : undefined;
  }
}

export function Log({ path, follow = false }) {
  const [box, lines, pinned] = [useRef(), useRef(new Lines()), useRef(true)];
  const [[, redraw], [top, setTop]] = [useState(), useState(0)];
  const problem = useStream(
    async (signal, alive) => {
      if (lines.current.ended) return true;
      const fresh = new Lines();
      let restAt = performance.now() + WORK_MS;
      for await (const batch of frames(follow ? `${path}?follow=true&tail=${TAIL_BYTES}` : path, signal)) {
        for (const [kind, data] of batch) {
          fresh.take(kind, data);
          if (performance.now() > restAt) restAt = (await sleep(0), performance.now() + WORK_MS);
        }
        lines.current = fresh;
        alive();
        redraw({});
      }
      lines.current.ended ||= !follow;
      redraw({});
      return lines.current.ended;
    },
    [path],
  );
  const { texts, kinds, dropped, skippedBytes, ended } = lines.current;
  useLayoutEffect(() => {
    if (pinned.current) box.current.scrollTop = box.current.scrollHeight;
  });
  const scrolled = ({ target }) => {
    pinned.current = target.scrollTop + target.clientHeight >= target.scrollHeight - 2 * ROW_PX || (pinned.current && target.scrollTop >= top);
    setTop(target.scrollTop);
  };
  const first = Math.max(pinned.current ? texts.length - ROWS_DRAWN : Math.floor(top / ROW_PX) - 10, 0);
  const rows = texts
    .slice(first, first + ROWS_DRAWN)
    .map((text, n) => html`<div key=${first + n} class=${["", "", "stderr", "news"][kinds[first + n]]}>${text.replace(ESCAPES, "")}</div>`);
  const earlier = [skippedBytes && bytes(skippedBytes), dropped && counted(dropped, "line")].filter(Boolean).join(" and ");
  return html`<${Problem} error=${problem} />
    <div class="log" role="log" aria-live="off" aria-label="Output" tabindex="0" ref=${box} onScroll=${scrolled}>
      <div style=${{ height: `${texts.length * ROW_PX}px`, paddingTop: `${first * ROW_PX}px` }}>${rows}</div>
      ${!texts.length && html`<div class="news">${ended ? "It printed nothing." : "Waiting for output…"}</div>`}
    </div>
    <footer>${counted(texts.length, "line")}${earlier && html`. The first ${earlier} are left out: <code>meshctl logs</code> has it all`}</footer>`;
}
