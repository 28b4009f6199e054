// One model's panel on a sensor's page: its scores, values, cycle times, units or labels over time.

import { getJson, getLiveJson } from "../api.js";
import { createIntervalChart, createScoreChart, getContextLabel, mergeRuns } from "../charts.js";
import { getStateColour } from "../colours.js";
import { createRenderer, h } from "../dom.js";
import { formatDuration, formatTimestamp, isUnknown } from "../format.js";
import { renderCard, renderFigures, renderSelect, renderSwatch, renderUnitTable } from "../widgets.js";
import {
  formatAge,
  formatRow,
  getEndTime,
  hasValidValue,
  isCurrent,
  listLimits,
  SLOW_POLL_INTERVAL_MS,
} from "./status.js";
import { createThresholdForm } from "./threshold.js";

const HOUR_S = 3600;
const DAY_S = 86400;
const MAX_CHART_ROWS = 900;
const MAX_STRIP_ROWS = 120;
const MAX_LISTED_UNITS = 8;
const TIMELINE_REFRESH_S = 60; // A long period changes slowly, and its query is the costliest on the page.
const PERIOD_DAYS = { Day: 1, Week: 7, Month: 30, Year: 365 };

/** Returns the row with `start` and `end` as Unix times. */
const convertToAbsoluteTimes = (row) => ({
  ...row,
  start: row.from_time ?? row.time,
  end: row.to_time ?? getEndTime(row),
});

/**
 * Returns the `element`, `showStatus` for each new status of the sensor, and `update` to fetch and draw its rows.
 * `model` is an entry of the status's `models`.
 */
export function createModelPanel(sensorName, model, signal) {
  const view = createView(sensorName, model, signal);
  const latestResult = h("small");
  const periodChoices = Object.entries(PERIOD_DAYS).map(([name, days]) => [
    days * DAY_S,
    `${name}${view.periodSuffix}`,
  ]);
  const periodSelect = renderSelect([[0, "Latest"], ...periodChoices], {
    "aria-label": "Time shown",
    class: "small",
    onchange: changePeriod,
  });
  let rows = [];
  let periodFetchTime = 0;
  let now = 0;

  function changePeriod() {
    periodFetchTime = 0;
    return update();
  }

  function showStatus(sensor, serverTime) {
    now = serverTime;
    model = sensor.models.find(({ name }) => name === model.name) ?? model;
    view.showModel?.(model);
    const row = sensor.latest[model.name];
    if (!row) latestResult.textContent = "Nothing yet";
    else if (!isCurrent(sensor, now)) latestResult.textContent = "No current reading";
    else latestResult.textContent = [formatRow(row), formatAge(getEndTime(row), now)].filter(Boolean).join(", ");
  }

  async function update() {
    const periodS = Number(periodSelect.value);
    const isStillSelected = () => periodS === Number(periodSelect.value);
    if (!periodS) {
      const query = { model: model.name, since: rows.at(-1)?.time, limit: MAX_CHART_ROWS };
      const newRows = await getLiveJson("sensors", sensorName, "rows", query);
      const lastTime = rows.at(-1)?.time ?? 0;
      rows = [...rows, ...newRows.filter(({ time }) => time > lastTime)].slice(-MAX_CHART_ROWS);
      if (isStillSelected()) view.showRows(rows.map(convertToAbsoluteTimes), model);
    } else if (now - periodFetchTime >= TIMELINE_REFRESH_S) {
      const period = { since: now - periodS, until: now };
      const fetchRoute = (route) => getJson("sensors", sensorName, route, { model: model.name, ...period });
      const responses = await Promise.all(view.periodRoutes.map(fetchRoute));
      if (!isStillSelected()) return;
      periodFetchTime = now;
      view.showPeriod(responses, [period.since, period.until], model);
    }
    await view.updateSummary?.(now);
  }

  const controls = view.showPeriod && h(".row.under", view.controls, periodSelect);
  return { element: renderCard([view.title, latestResult], view.body, controls), showStatus, update };
}

/**
 * Returns what differs between kinds of model: the `title`, the `body` and `showRows`. A view that can also show a
 * long period has `showPeriod`, which receives the responses of its `periodRoutes`.
 */
function createView(sensorName, model, signal) {
  if (model.kind === "unit") return createUnitView();
  if (model.kind === "regressor") return createValueView(model, signal);
  if (model.kind === "cycle") return createCycleView(sensorName, model, signal);
  return model.threshold == null ? createLabelView(model) : createScoreView(sensorName, model, signal);
}

function createScoreView(sensorName, { name, kind }, signal) {
  const chart = createScoreChart({}, signal);
  const thresholdForm = kind === "detector" ? createThresholdForm(sensorName, name) : null;
  return {
    title: `${name}: score against threshold`,
    body: chart.element,
    controls: thresholdForm?.element,
    periodSuffix: "'s peaks",
    periodRoutes: ["timeline"],
    showModel: thresholdForm?.showModel,
    showRows: (rows, model) => chart.showRows(rows, model.threshold),
    showPeriod: ([peaks], times, model) => chart.showRows(peaks.map(convertToAbsoluteTimes), model.threshold, times),
  };
}

const convertHour = ({ time }, value, low, high) => ({ start: time, end: time + HOUR_S, value, low, high });

function createValueView({ name, target }, signal) {
  const chart = createIntervalChart(target || "Value", signal);
  return {
    title: `${name}: estimated ${target || "value"}`,
    body: chart.element,
    periodSuffix: ", by hour",
    periodRoutes: ["totals"],
    showRows: (rows, model) => chart.showRows(rows.filter(hasValidValue), listLimits(model)),
    showPeriod: ([hours], times, model) => {
      const rows = hours.map((hour) => convertHour(hour, hour.mean_value, hour.min_value, hour.max_value));
      chart.showRows(rows, listLimits(model), times);
    },
  };
}

function createCycleView(sensorName, model, signal) {
  const scoreView = createScoreView(sensorName, model, signal);
  const durationChart = createIntervalChart("Duration (s)", signal);
  const summary = h("div");
  const showSummary = createRenderer(summary, renderCycleFigures);
  let summaryFetchTime = 0;
  return {
    title: `${model.name}: cycles`,
    body: [summary, durationChart.element, scoreView.body],
    periodSuffix: ", by hour",
    periodRoutes: ["timeline", "totals"],
    showRows: (rows, current) => {
      scoreView.showRows(rows, current);
      const cycles = rows.filter(({ label }) => !isUnknown(label));
      durationChart.showRows(
        cycles.map(({ start, end }) => ({ start, end, value: end - start })),
        [],
      );
    },
    showPeriod: ([peaks, hours], times, current) => {
      scoreView.showPeriod([peaks], times, current);
      durationChart.showRows(
        hours.map((hour) => convertHour(hour, hour.mean_s, hour.min_s, hour.max_s)),
        [],
        times,
      );
    },
    updateSummary: async (now) => {
      if (now - summaryFetchTime < SLOW_POLL_INTERVAL_MS / 1000) return;
      const since = now - DAY_S + HOUR_S; // The totals cover whole hours, of which the current one is the 24th.
      showSummary(await getJson("sensors", sensorName, "totals", { model: model.name, since, until: now }));
      summaryFetchTime = now;
    },
  };
}

function renderCycleFigures(hours) {
  const sumHours = (getValue) => hours.reduce((sum, hour) => sum + getValue(hour), 0);
  const timedHours = hours.filter((hour) => hour.count > 0);
  const formatSeconds = (seconds) => (timedHours.length ? `${seconds.toFixed(2)} s` : "–");
  const totalS = sumHours((hour) => hour.count * hour.mean_s);
  return renderFigures([
    ["Cycles in 24 h", sumHours((hour) => hour.cycle_count).toLocaleString("en")],
    ["Anomalous", sumHours((hour) => hour.anomalous_count).toLocaleString("en")],
    ["Mean duration", formatSeconds(totalS / sumHours((hour) => hour.count))],
    ["Shortest", formatSeconds(Math.min(...timedHours.map((hour) => hour.min_s)))],
    ["Longest", formatSeconds(Math.max(...timedHours.map((hour) => hour.max_s)))],
  ]);
}

function createUnitView() {
  const body = h("div");
  const renderName = ({ path, time }) => [path.split(/[\\/]/).at(-1), " ", h("small", formatTimestamp(time))];
  const showUnits = createRenderer(body, (units) => units.length > 0 && renderUnitTable(units, renderName));
  return { title: "The last units", body, showRows: (rows) => showUnits(rows.slice(-MAX_LISTED_UNITS).toReversed()) };
}

function createLabelView({ name, healthy }) {
  const body = h("div");
  const labels = new Set(); // In order of first appearance, so that each keeps its colour.
  const showStrip = createRenderer(body, (rows) => {
    for (const label of rows.map((row) => row.label).sort()) labels.add(label);
    return rows.length > 0 && renderLabelStrip(rows, [...labels], healthy);
  });
  return { title: `${name}: what it heard`, body, showRows: (rows) => showStrip(rows.slice(-MAX_STRIP_ROWS)) };
}

function renderLabelStrip(rows, labels, healthyClasses) {
  const healthyLabels = healthyClasses?.length
    ? healthyClasses
    : rows.filter((row) => row.healthy).map((row) => row.label);
  const getColour = (label) => getStateColour(label, labels, healthyLabels);
  const startTime = rows[0].start;
  const durationS = rows.at(-1).end - startTime;
  const getPosition = ({ start, end }) => ({
    left: `${(100 * (start - startTime)) / durationS}%`,
    width: `${(100 * (end - start)) / durationS + 0.05}%`, // The overlap hides rounding seams.
  });
  const labelBlocks = rows.map((row) =>
    h("i", { style: { ...getPosition(row), background: getColour(row.label) }, title: row.label }),
  );
  const stateBlocks = mergeRuns(rows, getContextLabel).map((run) =>
    h("i", { style: getPosition(run), title: run.text }, run.text),
  );
  const legend = labels.map((label) => h("span.named", renderSwatch(getColour(label)), label));
  return [
    h(".strip", labelBlocks),
    stateBlocks.length > 0 && h(".strip.context", stateBlocks),
    h(
      "footer",
      h("span.pills", legend),
      h("small", `${formatDuration(durationS)} up to ${formatTimestamp(startTime + durationS)}`),
    ),
  ];
}
