// Where the data comes from: the server, or the report's own file. A failure is `{error}`.
"use strict";

function liveSource() {
  const newest = new Map();

  async function get(route, parameters = {}) {
    const response = await fetch(`data/${route}?${new URLSearchParams(parameters)}`);
    return response.json();
  }

  return {
    live: true,
    runs: () => get("runs"),
    ask(route, run, parameters = {}) {
      const topic = JSON.stringify([route, run.name, parameters.key]);
      const version = JSON.stringify([run.stamp, run.state, parameters]);
      if (newest.get(topic)?.version !== version) {
        const answer = get(route, { run: run.name, ...parameters }).catch(() => {
          newest.delete(topic);
          return { error: "The server does not answer." };
        });
        newest.set(topic, { version, answer });
      }
      return newest.get(topic).answer;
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
