// The page's three charts.

export const USES = { useful: "green", redone: "amber", waiting: "red", idle: "grey" };
const CURVE_TONES = ["blue", "amber", "purple"];

const color = (tone) => getComputedStyle(document.body).getPropertyValue(`--${tone}`);
const dates = (times) => times.map((time) => new Date(1000 * time));
const line = (tone, more) => ({ mode: "lines", line: { color: color(tone), width: 2, ...more } });
// Plotly takes its labels for HTML.
const escaped = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function axis(more) {
  const lines = { gridcolor: color("line"), linecolor: color("line"), zeroline: false };
  return { ...lines, automargin: true, fixedrange: true, ...more };
}

function draw(chart, traces, layout) {
  chart.hidden = !traces.length;
  if (chart.hidden) return;
  const common = {
    width: chart.clientWidth,
    height: chart.clientHeight,
    margin: { l: 8, r: 8, t: 6, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12, color: color("quiet") },
    hoverlabel: { bgcolor: color("card"), font: { color: color("text") } },
    showlegend: false,
    dragmode: false,
  };
  Plotly.react(chart, traces, { ...common, ...layout }, { displayModeBar: false });
}

export function drawCurves(chart, learning, logarithmic) {
  const traces = (learning?.curves ?? []).map((curve, number) => ({
    x: curve.steps,
    y: curve.values,
    name: escaped(curve.name.slice(0, 40)),
    ...line(CURVE_TONES[number]),
    mode: curve.steps.length < 30 ? "lines+markers" : "lines",
  }));
  const stageLine = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: color("grey"), dash: "dot" } };
  draw(chart, traces, {
    xaxis: axis({ title: { text: "step", standoff: 2 }, showgrid: false, showline: true }),
    yaxis: axis({ type: logarithmic ? "log" : "linear" }),
    shapes: learning?.stage_starts.map((step) => ({ ...stageLine, x0: step, x1: step })),
    showlegend: traces.length > 1,
    legend: { orientation: "h", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
  });
}

function timeAxis(timeline) {
  const range = timeline && dates(timeline.span);
  return axis({ type: "date", range, nticks: 4, tickangle: 0, showgrid: false, showline: true });
}

export function drawThroughput(chart, timeline) {
  const traces = timeline && [
    { x: dates(timeline.times), y: timeline.speed, name: "samples/s", fill: "tozeroy", ...line("blue") },
  ];
  draw(chart, traces ?? [], { xaxis: timeAxis(timeline), yaxis: axis({ rangemode: "tozero", nticks: 4 }) });
}

export function drawTimeline(chart, timeline) {
  const most = Math.ceil(Math.max(1, ...(timeline ? [...timeline.trainers, ...timeline.shards] : [])));
  const counts = { domain: [0, 0.6], range: [0, 1.15 * most], tickvals: [0, most] };
  draw(chart, timeline ? timelineTraces(timeline) : [], {
    xaxis: timeAxis(timeline),
    yaxis: axis(counts),
    yaxis2: axis({ domain: [0.64, 1], range: [0, 2.2], visible: false }),
  });
}

function timelineTraces(timeline) {
  const x = dates(timeline.times);
  const marks = (times, symbol, size, tone, text) => ({
    x: dates(times),
    y: times.map(() => 1.6),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol, size, color: color(tone) },
    cliponaxis: false,
    hoverinfo: "x+text",
    text,
  });
  const uses = Object.entries(USES).map(([use, tone]) => ({
    x,
    y: timeline.shares[use],
    yaxis: "y2",
    stackgroup: "uses",
    fillcolor: color(tone),
    hoverinfo: "skip",
    ...line(tone, { width: 0, shape: "hvh" }),
  }));
  const { recoveries } = timeline;
  return [
    ...uses,
    marks(timeline.checkpoints, "diamond", 5, "quiet", "checkpoint"),
    marks(recoveries.map(({ time }) => time), "x", 10, "red", recoveries.map(({ cause }) => escaped(cause))),
    { x, y: timeline.trainers, name: "trainers", ...line("blue") },
    { x, y: timeline.shards, name: "shards", ...line("purple", { dash: "dot" }) },
  ];
}
