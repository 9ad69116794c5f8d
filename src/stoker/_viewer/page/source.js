// Where the data comes from: the server, or the report's own file. A failure is `{error}`.
"use strict";

const PATIENCE_MILLISECONDS = 2000;
const ASKED_TOGETHER = ["run", "sample"];
const RUNS_IN_A_REQUEST = 34;

/** The state of the line to the server: "live", "waiting" or "lost". */
class Connection {
  state = "live";
  pending = 0;
  waiters = new Set();
  onchange = () => {};

  become(state) {
    if (state === this.state) return;
    this.state = state;
    for (const giveUp of this.waiters) giveUp();
    this.waiters.clear();
    this.onchange();
  }

  /** The answer to a request, or undefined as soon as the line is not live. */
  whileLive(request) {
    if (this.state !== "live") return Promise.race([request, undefined]);
    // A race with one lasting promise would keep every answer in memory.
    return new Promise((resolve) => {
      this.waiters.add(resolve);
      request.then(resolve).then(() => this.waiters.delete(resolve));
    });
  }

  /** A server is slow, and not gone, for as long as it answers something. */
  restartTimer() {
    clearTimeout(this.timer);
    if (!this.pending || this.state !== "live") return;
    // The second timer lets answers go first that came while the page itself was busy.
    const expire = () => (this.timer = setTimeout(() => this.become("waiting"), 200));
    this.timer = setTimeout(expire, PATIENCE_MILLISECONDS);
  }

  /** The answer, or undefined if the server is gone. */
  async get(route, parameters = {}) {
    if (!this.pending++) this.restartTimer();
    let answer;
    try {
      const response = await fetch(`data/${route}?${new URLSearchParams(parameters)}`);
      const isJson = response.headers.get("content-type")?.includes("json");
      const failure = { error: `The server answered with error ${response.status}.` };
      answer = isJson ? await response.json() : failure;
    } catch {
      // The state says so.
    }
    this.pending--;
    this.become(answer === undefined ? "lost" : "live");
    this.restartTimer();
    return answer;
  }
}

function liveSource() {
  const connection = new Connection();
  const newest = new Map();
  const lastKnown = new Map();
  const batches = new Map();

  /** Questions that differ only in run and key, and come at once, share a request. */
  async function getTogether(route, name, { key = "", ...span }) {
    const question = JSON.stringify([route, span]);
    const open = batches.get(question) ?? batches.set(question, []).get(question);
    const holding = open.find(({ names }) => names.includes(name));
    if (!holding && !(open.at(-1)?.names.length < RUNS_IN_A_REQUEST)) {
      const [names, keys] = [[], []];
      const answers = Promise.resolve().then(() => {
        batches.delete(question);
        const asked = [...names.map((one) => ["run", one]), ...keys.map((one) => ["key", one])];
        return connection.get(`each/${route}`, [...Object.entries(span), ...asked]);
      });
      open.push({ names, keys, answers });
    }
    const { names, keys, answers } = holding ?? open.at(-1);
    if (!names.includes(name)) names.push(name);
    if (!keys.includes(key)) keys.push(key);
    const all = await answers;
    return Array.isArray(all) ? all[names.indexOf(name)][keys.indexOf(key)] : all;
  }

  return {
    live: true,
    connection,
    runs: () => connection.get("runs"),
    /** During an outage it gives the last answer about that run, or `{error, unanswered}`. */
    async ask(route, run, parameters = {}) {
      const topic = JSON.stringify([route, run.name, parameters.key]);
      const version = JSON.stringify([run.stamp, run.state, parameters]);
      const { first, last, ...subject } = parameters;
      const about = JSON.stringify([route, run.name, subject]);
      if (newest.get(topic)?.version !== version) {
        const request = ASKED_TOGETHER.includes(route)
          ? getTogether(route, run.name, parameters)
          : connection.get(route, { run: run.name, ...parameters });
        newest.set(topic, { version, request });
        request.then((answer) => {
          if (answer === undefined) newest.delete(topic);
          // The whole of a curve serves for any zoom.
          else if (first === undefined || !lastKnown.has(about)) lastKnown.set(about, answer);
        });
      }
      return (
        (await connection.whileLive(newest.get(topic).request)) ??
        lastKnown.get(about) ?? { error: "No answer from the server yet.", unanswered: true }
      );
    },
  };
}

function savedSource(saved) {
  const answers = new Map(saved.answers);
  return {
    live: false,
    runs: async () => saved.runs,
    async ask(route, run, { key } = {}) {
      const all = answers.get(run.name);
      if (all.error) return all;
      return route === "run" ? all.run : new Map(all[route]).get(key);
    },
  };
}

const source = $("#saved") ? savedSource(JSON.parse($("#saved").textContent)) : liveSource();
const isWaiting = () => source.connection?.state === "waiting";
