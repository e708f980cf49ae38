// Asks for the job's figures, and fills the page. Whatever comes from the job is set as text.

import { USES, drawCurves, drawThroughput, drawTimeline } from "./charts.js";
import { bytes, clock, count, figure, percent, span, whole } from "./format.js";

const POLL_MS = 2000;
const PATIENCE_MS = 8000;
const PHASES = { data: "green", compute: "blue", network: "purple", shard: "amber", waiting: "grey" };

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sentences = (...parts) => parts.filter(Boolean).join(" ");

let figures = null;
let chosen = ""; // the subject of the curves

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

// What has not changed is left alone, so that it stays selected and is not read aloud again.
function fill(id, ...children) {
  const element = byId(id);
  const fresh = make(element.tagName, ...children);
  if (fresh.innerHTML !== element.innerHTML) element.replaceChildren(...fresh.childNodes);
}

function toned(element, tone, sign = "■") {
  element.style.setProperty("--tone", `var(--${tone})`);
  element.dataset.sign = sign;
  return element;
}

function showHealth({ name, health, members, ...job }) {
  document.title = `${health.state} · ${name} · Shoal`;
  document.querySelector("header").dataset.state = health.state;
  fill("state", health.state);
  fill("name", name);
  const roles = { trainer: "trainer", pserver: "shard", master: "master" };
  const present = Object.keys(roles).filter((role) => members[role]);
  fill("members", present.map((role) => count(members[role], roles[role])).join(", "));
  byId("trouble").hidden = !health.cause;
  fill("cause", health.cause);
  fill("advice", health.advice);
  Object.assign(byId("progress"), { hidden: !job.total_steps, max: job.total_steps || 1, value: job.step });

  const { step, total_steps: total, seconds_left: left, checkpoint_age: age } = job;
  const facts = {
    Done: total && `${Math.floor((100 * step) / total)}%`,
    Step: whole(step) + (total ? ` of ${whole(total)}` : ""),
    Stage: job.stage > 1 && whole(job.stage),
    "Time left": left !== null && span(Math.ceil(left)),
    Ends: left !== null && left < 1e9 && clock(job.time + left),
    "Last checkpoint": age !== null && `${span(Math.round(age))} ago`,
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  fill("facts", ...known.map(([term, value]) => make("div", make("dt", term), make("dd", value))));
}

// The mean of the first few, since one point is mostly noise.
function early(values) {
  const few = values.slice(0, Math.ceil(values.length / 30));
  return figure(sum(few) / few.length);
}

function showLearning({ learning }) {
  const { subjects = [], curves = [] } = learning ?? {};
  fill("subject", ...subjects.map((subject) => new Option(subject, subject)));
  byId("subject").value = chosen || learning?.subject;
  byId("subject").hidden = subjects.length < 2;
  const told = curves.map(({ name, values, not_finite: bad }) =>
    sentences(
      values.length === 1 && `${name} is ${figure(values[0])}.`,
      values.length > 1 && `${name} went from ${early(values)} to ${early(values.toReversed())}.`,
      bad && `${name} was not finite at ${count(bad, "point")}.`,
    ),
  );
  fill("learning", sentences(...told) || "There is no curve yet.");
}

function showSpeed({ speed, members }) {
  const { samples_per_second: rate, batch_seconds: phases, slowest } = speed;
  const batch = sum(Object.values(phases ?? {}));
  const pace = `${members.trainer ? "" : "It last ran at "}${figure(rate ?? 0)} samples/s, with ${span(batch)} a batch.`;
  const cause = speed.remedy?.replace(/^./, (letter) => letter.toLowerCase());
  fill("speed", phases ? `${pace} The bottleneck is ${cause}` : "It is not training now.");
  fill(
    "slowest",
    slowest
      ? `Slowest trainer: pid ${slowest.pid} on ${slowest.host}, ${span(slowest.seconds)}, ` +
          `mostly ${slowest.bottleneck}. Median: ${span(slowest.median_seconds)}.`
      : "",
  );
  const shares = Object.entries(phases ?? {}).map(([phase, seconds]) => [phase, seconds / (batch || 1)]);
  const bars = shares.map(([phase, share]) => {
    const bar = toned(make("div"), PHASES[phase]);
    bar.style.flex = share;
    return bar;
  });
  fill("phases", ...bars);
  fill("phase-legend", ...shares.map(([phase, share]) => toned(make("li", `${phase} ${percent(share)}`), PHASES[phase])));
}

function showFailures({ timeline }) {
  if (!timeline) return fill("failures", "The job has no history yet.");
  const { seconds, last_recoveries: recoveries } = timeline;
  const useful = seconds.useful / (seconds.useful + seconds.redone + seconds.waiting || 1);
  const events = [count(timeline.recovery_count, "recovery", "recoveries"), count(timeline.checkpoint_count, "checkpoint")];
  fill("failures", `${percent(useful)} of the time was useful, with ${events.join(" and ")}.`);
  const spent = Object.entries(USES).filter(([use]) => seconds[use] >= 0.5);
  fill(
    "use-legend",
    ...spent.map(([use, tone]) => toned(make("li", `${use} ${span(Math.round(seconds[use]))}`), tone)),
    toned(make("li", "recovery"), "red", "✖"),
    toned(make("li", "checkpoint"), "quiet", "◆"),
    toned(make("li", "trainers"), "blue", "━"),
    toned(make("li", "shards"), "purple", "┅"),
  );
  fill("recoveries", ...recoveries.map(({ time, cause }) => make("li", `${clock(time)}: ${cause}`)).reverse());
}

function sizeRow(name, text, used, most) {
  const bar = Object.assign(make("progress"), { max: most || 1, value: used, ariaLabel: name });
  const heading = Object.assign(make("th", name), { scope: "row", title: name });
  return make("tr", heading, make("td", text), make("td", most ? bar : ""));
}

function showRoom({ room, stream }) {
  const fullest = Math.max(0, ...room.shards.map((shard) => shard.memory / shard.max_memory));
  fill(
    "room",
    sentences(
      fullest && `The fullest shard uses ${percent(fullest)} of its memory.`,
      room.table_count
        ? `The job has ${count(room.table_count, "table")}, of ${bytes(room.table_bytes)}.`
        : "There are no embedding tables to show.",
    ),
  );
  fill("stream", stream ? describeStream(stream) : "");
  fill(
    "sizes",
    ...room.shards.map(({ shard, memory, max_memory: most }) =>
      sizeRow(`Shard ${shard}`, `${bytes(memory)} of ${bytes(most)}`, memory, most),
    ),
    ...room.tables.map(({ name, rows, max_rows: most, bytes: size }) =>
      sizeRow(name, `${whole(rows)}${most ? ` of ${whole(most)}` : ""} rows, ${bytes(size)}`, rows, most),
    ),
  );
}

function describeStream({ backlog, files_trained: trained, newest_age: age, set_aside: aside, last_set_aside: why }) {
  return sentences(
    `The stream is ${count(backlog, "file")} behind, with ${whole(trained)} trained.`,
    age !== null && `The newest of those was written ${span(Math.round(age))} ago.`,
    aside && `It has set ${count(aside, "file")} aside. The last: ${why}`,
  );
}

function showStale(why) {
  byId("stale").hidden = !why;
  fill("stale", why);
}

// After the text, which decides how much room they have.
function drawCharts() {
  if (!figures) return;
  drawCurves(byId("curves"), figures.learning, byId("logarithmic").checked);
  drawThroughput(byId("throughput"), figures.timeline);
  drawTimeline(byId("timeline"), figures.timeline);
}

async function update() {
  const query = new URLSearchParams(location.search);
  query.set("subject", chosen);
  let answered = false;
  try {
    const response = await fetch(`figures?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    figures = await response.json();
    answered = true;
  } catch {
    const since = figures ? `These figures are stale. They are from ${clock(figures.time)}. ` : "";
    showStale(`${since}The dashboard does not answer, as when its command has ended.`);
  }
  document.body.classList.toggle("stale", !answered);
  if (answered) {
    showStale(figures.caveat);
    for (const show of [showHealth, showLearning, showSpeed, showFailures, showRoom]) show(figures);
  }
  drawCharts();
}

async function poll() {
  try {
    if (!document.hidden || !figures) await update();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("subject").addEventListener("change", (event) => {
  chosen = event.target.value;
  update();
});
byId("logarithmic").addEventListener("change", drawCharts);
addEventListener("resize", drawCharts);
document.addEventListener("visibilitychange", update);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
poll();
