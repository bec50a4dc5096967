// Draws a report's file once, or polls the endpoint.

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const HELD_TIMEOUT_MS = 60000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function draw(main, { charts, flame, pulse, state }) {
  const part = (name) => main.querySelector(`[data-drawn="${name}"]`);
  const now = pulse && pulse.started + pulse.seconds;
  drawCharts(part("history"), charts, now);
  drawFlame(part("flame"), flame, choices, format.seconds);
  if (pulse) drawCharts(part("rates"), rateCharts(pulse, state === "ended"), now);
}

function follow(main) {
  const [status, pause] = ["[role=status]", "header button"].map((each) => document.querySelector(each));
  let [latest, shown, answers, paused] = [null, null, true, false];

  function update() {
    const model = latest?.model;
    if (!paused && latest !== shown) {
      document.title = `${model.program} - obsrt`;
      document.querySelector("h1").textContent = model.program;
      refresh(main, (shown = latest).html);
      draw(main, model);
    }
    let text = { running: "Live", stalled: "Stalled", ended: "Ended" }[model?.state];
    const isLost = !answers && model?.state !== "ended";
    if (isLost) {
      const last = model && format.clock(model.pulse.started + model.pulse.seconds);
      text = `The program does not answer.${last ? ` What happened since ${last} is not known.` : ""}`;
    }
    status.textContent = paused ? "Paused" : text;
    status.classList.toggle("bad", Boolean(model?.is_bad || isLost));
  }

  async function read(path, timeout) {
    try {
      const answer = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(timeout) });
      const now = await answer.json();
      // A poll that the last figures have overtaken is dropped.
      const isOver = latest?.model.state === "ended" && latest.model.pulse.started === now.model.pulse.started;
      if (now.model && !isOver) latest = now;
      return true;
    } catch {
      return false;
    }
  }

  async function poll() {
    for (; ; await sleep(POLL_MS)) {
      if (paused || document.hidden) continue;
      answers = await read("live.json", TIMEOUT_MS);
      update();
    }
  }

  // The port closes with the job, so its last figures go to a request that is already waiting.
  async function awaitEnd() {
    for (;;) {
      const pace = sleep(POLL_MS);
      if (await read("last.json", HELD_TIMEOUT_MS)) update();
      await pace;
    }
  }

  pause.onclick = () => {
    pause.ariaPressed = paused = !paused;
    update();
  };
  awaitEnd();
  poll();
}

sortTables(document);
for (const main of document.querySelectorAll("main")) {
  main.dataset.frozen ? draw(main, JSON.parse(main.dataset.frozen)) : follow(main);
}
