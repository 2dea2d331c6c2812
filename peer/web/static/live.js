// Hooks that keep a view up to date.

import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { call, events } from "/api.js";

const RETRY_MS = 2000;

export const news = new EventTarget();
export const sleep = (ms) => new Promise((done) => setTimeout(done, ms));

function useVisible() {
  const [visible, setVisible] = useState(!document.hidden);
  useEffect(() => {
    const look = () => setVisible(!document.hidden);
    document.addEventListener("visibilitychange", look);
    return () => document.removeEventListener("visibilitychange", look);
  }, []);
  return visible;
}

// Runs `work` again whenever it fails, until it returns true. A browser has six connections for all its
// tabs, so a hidden one gives its own up.
export function useStream(work, keys) {
  const visible = useVisible();
  const [problem, setProblem] = useState(null);
  useEffect(() => {
    if (!visible) return undefined;
    const stop = new AbortController();
    (async () => {
      while (!stop.signal.aborted) {
        try {
          if (await work(stop.signal, () => setProblem(null))) return;
        } catch (error) {
          if (!stop.signal.aborted) setProblem(error);
        }
        await sleep(RETRY_MS);
      }
    })();
    return () => stop.abort();
  }, [visible, ...keys]);
  return problem;
}

export function useEvents(path, hear) {
  return useStream(
    async (signal, alive) => {
      for await (const [name, data] of events(path, signal)) {
        alive();
        hear(name, data);
      }
    },
    [path],
  );
}

export function useNews(name, hear) {
  const latest = useRef();
  latest.current = hear;
  useEffect(() => {
    const listener = (event) => latest.current(event.detail);
    news.addEventListener(name, listener);
    return () => news.removeEventListener(name, listener);
  }, [name]);
}

// What is shown stays until the next answer is there. Reloads that come meanwhile become one.
export function useData(path, { json, gapMs = 0 } = {}) {
  const [state, setState] = useState({});
  const key = JSON.stringify([path, json]);
  const [run, gap] = [useRef({}), useRef()];
  gap.current = gapMs;
  const reload = useCallback(async () => {
    if (!path) return;
    if (run.current.key === key && run.current.busy) return void (run.current.again = true);
    const mine = (run.current = { key, busy: true, again: true });
    while (mine.again && run.current === mine) {
      mine.again = false;
      const next = await call(path, { json }).then(
        (data) => ({ data, error: null, cursor: null }),
        (error) => ({ error }),
      );
      if (run.current === mine) setState((before) => ({ ...before, ...next }));
      await sleep(gap.current);
    }
    mine.busy = false;
  }, [key]);
  useEffect(() => {
    reload();
    return () => (run.current = {});
  }, [reload]);
  useNews("hello", ({ again }) => again && reload());
  return { ...state, reload, set: (change, more) => setState((before) => ({ ...before, ...more, data: change(before.data) })) };
}

export function useSettled(value, ms) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), ms);
    return () => clearTimeout(timer);
  }, [JSON.stringify(value)]);
  return settled;
}
