// The plant overview: every sensor by area, as tiles or as compact lines, beside the alarms.

import { getLiveJson, poll } from "../api.js";
import { BAD, GOOD } from "../colours.js";
import { buildLink, createRenderer, h, setChildren } from "../dom.js";
import { capitalize, formatContext, isUnknown } from "../format.js";
import { loadValue, storeValue } from "../storage.js";
import { createAuditTrail } from "../watch/audit.js";
import { createAlarmList } from "../watch/list.js";
import { createLiveSpectrogram } from "../watch/live.js";
import { createReportButton } from "../watch/report.js";
import {
  formatAge,
  formatLevel,
  formatRow,
  getCondition,
  getNewestRowTime,
  isCurrent,
  isLive,
  listModelsWithRows,
  markDisconnected,
  POLL_INTERVAL_MS,
  renderPlantVerdict,
  renderStatePills,
  summarizeSensors,
} from "../watch/status.js";
import { renderEmptyState, renderHeading } from "../widgets.js";

const MAX_DEFAULT_TILES = 9; // More tiles than this do not fit on one screen.
const LAYOUT_KEY = "watch layout";
const EXAMPLE_SETTINGS = `store = "plant-data"

[[sensor]]
name = "press-3"
source = "device:USB Audio"

[web]
port = 8000`;

export default async function showWatchPage(page, _, { signal, workspace }) {
  if (!workspace.store) {
    const text = "A monitor analyses live sound, and serves this page. Save this as plant.toml, then start it.";
    const steps = [h("pre", EXAMPLE_SETTINGS), h("pre", "machinear monitor plant.toml")];
    return setChildren(
      page,
      renderHeading("Watch"),
      renderEmptyState("eye", "This folder is not a monitor's store", text, steps),
    );
  }
  const banner = h("div");
  const areaList = h("div");
  const layoutButtons = h("span.row", { role: "group", "aria-label": "Layout" });
  const alarmList = createAlarmList();
  const auditTrail = createAuditTrail();
  const sensorColumn = h("div", h("h2.section", "Sensors", layoutButtons), areaList, auditTrail.element);
  setChildren(
    page,
    renderHeading("Watch", { actions: createReportButton() }),
    banner,
    h(".split.watch", sensorColumn, alarmList.element),
  );

  const sensorViews = new Map();
  const areaSummaries = new Map();
  let overview = { now: 0, sensors: [], counts: {} };
  let isDisconnected = false;
  let selectedLayout = loadValue(LAYOUT_KEY);

  function selectLayout(layout) {
    selectedLayout = layout;
    storeValue(LAYOUT_KEY, layout);
    showOverview();
  }

  const showLayoutButtons = createRenderer(layoutButtons, (current) =>
    ["Tiles", "Compact"].map((layout) =>
      h("button.small", { "aria-pressed": String(layout === current), onclick: () => selectLayout(layout) }, layout),
    ),
  );
  const showAreas = createRenderer(areaList, ({ areas, layout }) => {
    sensorViews.clear();
    return areas.map(([area, names]) => {
      for (const name of names) sensorViews.set(name, layout === "Tiles" ? createTile(name, signal) : createLine(name));
      areaSummaries.set(area, h("small"));
      const title = (area || areas.length > 1) && h("h3", area || "No area", areaSummaries.get(area));
      const elements = names.map((name) => sensorViews.get(name).element);
      return h("section.area", title, h(layout === "Tiles" ? ".grid" : ".grid.compact", elements));
    });
  });

  function showOverview() {
    const { now } = overview;
    const sensors = isDisconnected ? overview.sensors.map(markDisconnected) : overview.sensors;
    const layout = selectedLayout ?? (sensors.length > MAX_DEFAULT_TILES ? "Compact" : "Tiles");
    const areas = groupByArea(sensors);
    showLayoutButtons(layout);
    showAreas({ layout, areas: areas.map(([area, members]) => [area, members.map(({ name }) => name)]) });
    const verdict = renderPlantVerdict(overview, isDisconnected);
    if (!verdict.isEqualNode(banner.firstChild)) setChildren(banner, verdict);
    for (const [area, members] of areas) areaSummaries.get(area).textContent = summarizeSensors(members, now);
    for (const sensor of sensors) sensorViews.get(sensor.name).showStatus(sensor, now);
  }

  async function updateOverview() {
    overview = await getLiveJson("overview");
    isDisconnected = false;
    showOverview();
  }

  function showDisconnected() {
    isDisconnected = true;
    showOverview();
  }

  async function updateSpectrograms() {
    for (const view of [...sensorViews.values()]) await view.spectrogram?.update();
  }

  // Separate polls, so that the banner never waits for the spectrograms or the lists.
  await Promise.all([
    poll(updateOverview, POLL_INTERVAL_MS, signal, showDisconnected),
    poll(() => alarmList.update([...sensorViews.keys()]), POLL_INTERVAL_MS, signal),
    poll(auditTrail.update, POLL_INTERVAL_MS, signal),
    poll(updateSpectrograms, POLL_INTERVAL_MS, signal),
  ]);
}

/** Returns [area, sensors] pairs in natural order. Sensors without an area come last, under "". */
function groupByArea(sensors) {
  const { compare } = new Intl.Collator("en", { numeric: true });
  const sorted = sensors.toSorted((first, second) => compare(first.name, second.name));
  const groups = [...Map.groupBy(sorted, ({ area }) => area || "")];
  return groups.sort(([first], [second]) => Number(!first) - Number(!second) || compare(first, second));
}

/** Returns each model's newest row, or none if they no longer describe the machine. */
const listCurrentRows = (sensor, now) =>
  isCurrent(sensor, now) ? listModelsWithRows(sensor).flatMap((model) => sensor.latest[model.name] ?? []) : [];

const hasScoreBar = (row) => row.threshold != null && row.score != null && !row.verdict && !isUnknown(row.label);

/** Returns a bar for a row's score, with the threshold at its middle. */
function renderScoreBar({ score, threshold }) {
  const style = { width: `${Math.min(100, (50 * score) / threshold)}%`, background: score > threshold ? BAD : GOOD };
  return h("span.meter.limited", { title: `The threshold is ${threshold}` }, h("i", { style }));
}

function renderReading(row) {
  if (!hasScoreBar(row)) return h(".reading.textual", h("span", row.model), h("b", formatRow(row)));
  return h(".reading", h("span", row.model), renderScoreBar(row), h("b", row.score.toFixed(2)));
}

/** Returns what both layouts share: the linked card, with its name and state pills above `content`. */
function createSensorCard(name, content) {
  const pills = h("span.pills");
  const element = h("a.card.sensor", { href: buildLink("sensor", { name }) }, h("h2", h("span", name), pills), content);
  const showPills = createRenderer(pills, renderStatePills);

  function showState(sensor, now) {
    element.classList.toggle("alarmed", sensor.alarms > 0);
    element.classList.toggle("stale", !isCurrent(sensor, now));
    showPills({ alarmCount: sensor.alarms, ...getCondition(sensor, now) });
  }

  return { element, showState };
}

function createTile(name, signal) {
  const spectrogram = createLiveSpectrogram(name, signal);
  const readings = h("div");
  const { element, showState } = createSensorCard(name, [spectrogram.canvas, readings]);

  function showStatus(sensor, now) {
    showState(sensor, now);
    const age = Object.keys(sensor.latest).length > 0 && formatAge(getNewestRowTime(sensor), now);
    const context = isLive(sensor) && formatContext(sensor.context);
    const detail = capitalize(sensor.detail) || (age && `Its last sound is from ${age}`) || context || sensor.source;
    const footer = h("footer", h("small", detail), h("small", formatLevel(sensor)));
    setChildren(readings, listCurrentRows(sensor, now).map(renderReading), footer);
  }

  return { element, showStatus, spectrogram };
}

/** The compact layout shows one reading: the score that is highest against its threshold, or else the first. */
function createLine(name) {
  const reading = h("div");
  const { element, showState } = createSensorCard(name, reading);

  function showStatus(sensor, now) {
    showState(sensor, now);
    const rows = listCurrentRows(sensor, now);
    const getRatio = (row) => (hasScoreBar(row) ? row.score / row.threshold : -1);
    const [row] = rows.toSorted((first, second) => getRatio(second) - getRatio(first));
    element.title = capitalize(sensor.detail) || name;
    setChildren(reading, row ? renderReading(row) : h("small", capitalize(sensor.detail) || "No current reading"));
  }

  return { element, showStatus };
}
