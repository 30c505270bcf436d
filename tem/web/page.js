// The page of `tem serve --http`. Whatever comes from the API is set as text, never as markup.
"use strict";

const REFRESH_MS = 1000;
const PLOTS = 12;
const ROWS = 50;
const COLOURS = ["#2f6fde", "#e8833a", "#2e9e6b", "#c94f9b", "#7a5fd3", "#18a0b8", "#b59a17",
  "#d9534f", "#6b8e23", "#a9714b"];
const OTHERS = "#9aa3b2";
const AXES = { legend: "never", gridLineColor: "#8884", axisLineColor: "#888", includeZero: true };

const byId = (id) => document.getElementById(id);
const plots = new Map();
let timeline = null;
let settled = null; // the incident on show, once it can change no more

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function ask(path, query = {}) {
  const answer = await fetch(`api/${path}?${new URLSearchParams(query)}`);
  const text = await answer.text();
  if (!answer.ok) throw new Error(text);
  return text.split("\n").filter(Boolean).map((line) => JSON.parse(line));
}

const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
function short(value) {
  if (value === null) return "–";
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.abs(value)) / 3)));
  return compact.format(value / 1000 ** power) + ["", "k", "M", "G", "T"][power];
}
const exact = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 12 }) ?? "–";
const utc = (time) => time.replace("T", " ").replace("Z", "");
const milliseconds = (seconds) => (seconds === null ? "–" : `${(seconds * 1000).toFixed(2)} ms`);

// A column is a heading, a function from a row to text or an element, and perhaps a class.
function fill(id, columns, rows, ifEmpty) {
  const line = (tag, cells) => {
    const tr = element("tr");
    cells.forEach((cell, i) => tr.appendChild(element(tag, "", columns[i][2])).append(cell));
    return tr;
  };
  const table = byId(id).cloneNode();
  if (rows.length) table.append(line("th", columns.map(([heading]) => heading)));
  else table.append(line("td", [element("span", ifEmpty, "quiet")]));
  table.append(...rows.map((row) => line("td", columns.map(([, cell]) => cell(row)))));
  // Leaving an unchanged table alone keeps the reader's selection.
  if (!table.isEqualNode(byId(id))) byId(id).replaceWith(table);
}

function formatValues(values) {
  return Object.entries(values).map(([name, value]) => `${name} = ${exact(value)}`).join(", ");
}

function describe(incident) {
  if (incident.kind === "blind") {
    const cause = incident.cause ? `${incident.host || "controller"}, ${incident.cause}` : "packets were missed";
    const events = (incident.events ?? 1) === 1 ? "1 event" : `${exact(incident.events)} events`;
    return `Blind (${cause}): ${events} could fail to fire`;
  }
  const missing = incident.missing_hosts?.length ? `: without ${incident.missing_hosts.slice(0, 3).join(", ")}` : "";
  return formatValues(incident.peak_values ?? incident.values) + (incident.partial ? ` (partial${missing})` : "");
}

const INCIDENT_COLUMNS = [
  ["Incident", (row) => Object.assign(element("a", `#${row.incident}`), { href: `#${row.incident}` })],
  ["Began (UTC)", (row) => utc(row.time)],
  ["Event", (row) => element("span", row.event || "–", row.state === "open" ? "bad" : "")],
  ["Group", (row) => row.group_text],
  ["Peak values", describe],
  ["Firings", (row) => exact(row.firings), "number"],
];

const VALUE_COLUMNS = [
  ["Firing", (row) => row.label],
  ["Window (UTC)", (row) => utc(row.time)],
  ["Values", (row) => formatValues(row.values)],
];

const HOST_COLUMNS = [
  ["Host", (host) => host.name],
  ["State", (host) => element("span", host.state, host.up ? "good" : "bad")],
  ["Packets/s", (host) => short(host.packets_per_second), "number"],
  ["Flows", (host) => exact(host.counters.flows), "number"],
  ["Drops", (host) => element("span", exact(host.drops), host.drops ? "bad" : ""), "number"],
  ["Clock error", (host) => milliseconds(host.clock_error_s), "number"],
  ["Report delay", (host) => milliseconds(host.report_delay_s), "number"],
  ["Owns", (host) => host.owns.slice(0, 3).join(", ") + (host.owns.length > 3 ? ", …" : "")],
];

async function showPlot(event) {
  if (!plots.has(event.name)) {
    const card = byId("events").appendChild(element("div"));
    card.append(element("h3"), element("p", "", "quiet"), element("div", "", "plot"));
    plots.set(event.name, { card });
  }
  const plot = plots.get(event.name);
  const [title, caption, canvas] = plot.card.children;
  const [trend] = await ask("trend", { event: event.name });
  const time = (step) => new Date(trend.from_ms + step * trend.step_ms);
  const file = trend.values.map((value, step) => [time(step), value ?? NaN, trend.threshold]);
  title.replaceChildren(event.name, element("span", event.blind ? " blind" : "", "bad"));
  caption.textContent = trend.value + (trend.threshold === null
    ? "" : ` when it fires; the dashed threshold is ${short(trend.threshold)}`);
  caption.title = event.definition;
  if (plot.graph) return plot.graph.updateOptions({ file });
  plot.graph = new Dygraph(canvas, file, {
    ...AXES, labels: ["time", "value", "threshold"], colors: [COLOURS[0], "#d9534f"],
    labelsUTC: true, interactionModel: {}, yRangePad: 6,
    axes: { y: { axisLabelFormatter: short, axisLabelWidth: 40, pixelsPerLabel: 25 } },
    series: { value: { drawPoints: true, pointSize: 2.5 }, threshold: { strokePattern: [5, 4] } },
  });
}

async function showEvents(status) {
  const listed = await ask("events", { match: byId("match").value, limit: PLOTS });
  const events = listed.filter((event) => !event.template);
  for (const [name, plot] of plots) {
    if (events.some((event) => event.name === name)) continue;
    plot.graph?.destroy();
    plot.card.remove();
    plots.delete(name);
  }
  byId("events-note").textContent = status.events
    ? `${listed.length} of ${exact(status.events)}` : "None yet. Add some with tem add.";
  await Promise.all(events.map(showPlot));
}

function showRecording(incident) {
  const { flows, timeline: total, from_us, step_us, bytes } = incident.recording;
  const offset = from_us / 1000 - Date.parse(incident.opened);
  const rows = total.map((all, step) => {
    const each = flows.map((flow) => flow.timeline[step]);
    return [offset + step * step_us / 1000, all - each.reduce((a, b) => a + b, 0), ...each];
  });
  timeline?.destroy();
  timeline = new Dygraph(byId("timeline"), rows, {
    ...AXES, labels: ["ms", "others", ...flows.map((_, i) => `flow ${i}`)],
    colors: [OTHERS, ...COLOURS], stackedGraph: true, stepPlot: true, fillAlpha: 0.85, strokeWidth: 0,
    axes: { y: { axisLabelFormatter: short }, x: { axisLabelFormatter: (ms) => `${short(ms)} ms` } },
  });
  byId("timeline-note").textContent = `Bytes in each ${step_us} µs, by time from the incident's ` +
    "opening. Drag to zoom; double-click to zoom out.";
  const swatch = (flow) => {
    const square = element("span", "■");
    square.style.color = COLOURS[flows.indexOf(flow)];
    return square;
  };
  fill("flows", [
    ["", swatch],
    ["Top flows", (flow) => flow.group_text],
    ["Seen on", (flow) => flow.host],
    ["Packets", (flow) => exact(flow.packets), "number"],
    ["Bytes", (flow) => exact(flow.bytes), "number"],
    ["Share", (flow) => `${(100 * flow.bytes / bytes).toFixed(1)}%`, "number"],
  ], flows, "");
}

async function showIncident() {
  const number = location.hash.slice(1);
  byId("detail").hidden ||= !number;
  if (!number) settled = null;
  if (!number || number === settled?.number && settled.closed) return;
  const [incident] = await ask("show", { incident: number });
  const { recording } = incident;
  const packets = recording?.packets ?? 0;
  byId("detail").hidden = false;
  byId("detail-title").textContent = `#${number} ${incident.event} ${incident.group_text}`;
  byId("detail-facts").textContent = `Began ${utc(incident.time)} UTC, ${incident.state}. ` +
    `${describe(incident)}. ` + (incident.kind === "blind" ? "" : recording
    ? `Recorded ${exact(packets)} packets of ${recording.flow_count} flows${recording.partial ? " (partial)" : ""}.`
    : "To see the packets next time, add “then record” to the event.");
  byId("values").hidden = !incident.peak_values;
  fill("values", VALUE_COLUMNS, incident.peak_values ? [
    { label: "First", time: incident.time, values: incident.first_values },
    { label: "Peak", time: incident.peak, values: incident.peak_values },
    { label: "Last", time: incident.last, values: incident.values },
  ] : [], "");
  byId("recording").hidden = byId("download").hidden = !packets;
  Object.assign(byId("download"), { href: `api/packets?incident=${number}`, download: `incident-${number}.pcapng` });
  // Drawing again would undo the reader's zoom.
  if (packets && (number !== settled?.number || packets !== settled.packets)) showRecording(incident);
  settled = { number, packets, closed: incident.state === "closed" && !recording?.partial };
}

async function update() {
  const [[status], open, hosts] = await Promise.all([ask("status"), ask("open", { limit: ROWS }), ask("hosts")]);
  const up = hosts.filter((host) => host.up).length;
  byId("summary").textContent = `Open incidents: ${status.open_incidents} · Hosts up: ${up} of ${hosts.length}`;
  document.title = status.open_incidents ? `(${status.open_incidents}) Trumpet` : "Trumpet";
  fill("open", INCIDENT_COLUMNS, open, "None.");
  fill("hosts", HOST_COLUMNS, hosts.sort((a, b) => a.up - b.up), "No host has connected.");
  const past = (await ask("incidents", { limit: ROWS })).filter((row) => row.state === "closed");
  fill("past", INCIDENT_COLUMNS, past.reverse(), "None.");
  await showEvents(status);
  await showIncident();
  if (status.history_failing) throw new Error("The history's database is taking nothing.");
  if (status.history_lost) throw new Error(`${exact(status.history_lost)} items of history were lost.`);
}

function complain(error) {
  byId("trouble").textContent = error instanceof TypeError ? "The controller does not answer." : error.message;
}

function refresh() {
  update().then(() => { byId("trouble").textContent = ""; }, complain)
    .finally(() => setTimeout(refresh, REFRESH_MS));
}

addEventListener("hashchange", () => showIncident().then(() => scrollTo(0, 0), complain));
refresh();
