// Line charts: scores with their threshold, values with their interval, and spectra.

import uPlot from "../vendor/uplot/uPlot.esm.js";
import { BAD, BLUE, getSeriesColour, MUTED, WARN } from "./colours.js";
import { h, observeSize } from "./dom.js";
import { clamp, computeTicks, formatClock, formatHertz, formatShortHertz, formatValue } from "./format.js";

const STATE_LANE_PX = 16; // One line of axis text.
const SNAP_RADIUS_PX = 8; // A click this near a peak selects it.
const MIN_CURSOR_SPACING_PX = 4; // Denser harmonic cursors would hide the spectrum.
const MIN_NUMBER_SPACING_PX = 24; // The width of a cursor's number.
const AXIS = {
  stroke: "#5b6472",
  font: "11px Inter, system-ui, sans-serif",
  grid: { stroke: "#edf0f4", width: 1 },
  ticks: { show: false },
};
const NO_POINTS = { show: false };

/** Returns a uPlot legend formatter that shows a dash for a missing value. */
const createLegendFormat = (format) => (_, value) => (value == null ? "–" : format(value));
const formatDate = (seconds, options) => new Date(1000 * seconds).toLocaleString([], { hourCycle: "h23", ...options });
const formatDecibels = createLegendFormat((levelDb) => `${levelDb.toFixed(1)} dB`);

const WALL_CLOCK_AXIS = {
  scale: { time: true },
  value: createLegendFormat((seconds) => formatDate(seconds, { dateStyle: "medium", timeStyle: "medium" })),
  values: (_, marks, __, ___, stepS) =>
    marks.map((mark) =>
      formatDate(
        mark,
        stepS >= 86400 ? { day: "numeric", month: "short" } : { timeStyle: stepS < 60 ? "medium" : "short" },
      ),
    ),
};
const RECORDING_TIME_AXIS = {
  scale: { time: false },
  value: createLegendFormat((seconds) => formatClock(seconds, 1)),
  values: (_, marks, __, ___, stepS) => marks.map((mark) => formatClock(mark, stepS < 1 ? 1 : 0)),
};

/** Returns an `element` that follows its container's width, `update` to set its data, and `getPlot`. */
function createChart(options, signal) {
  const element = h(".chart");
  let plot;
  let data;
  const update = (newData) => {
    data = newData;
    if (plot) plot.setData(data);
    else if (data && element.clientWidth) plot = new uPlot({ ...options, width: element.clientWidth }, data, element);
  };
  observeSize(element, signal, () =>
    plot ? plot.setSize({ width: element.clientWidth, height: options.height }) : update(data),
  );
  signal.addEventListener("abort", () => plot?.destroy());
  return { element, update, getPlot: () => plot };
}

/** Merges adjacent rows with the same `getText` into {start, end, text}. Rows with no text are omitted. */
export function mergeRuns(rows, getText) {
  const runs = [];
  for (const row of rows) {
    const previous = runs.at(-1);
    const text = getText(row);
    if (previous?.text === text && row.start - previous.end < row.end - row.start) previous.end = row.end;
    else if (text) runs.push({ start: row.start, end: row.end, text });
  }
  return runs;
}

export const getContextLabel = ({ state, running }) => state ?? (running === false ? "off" : null);
const getUnknownCause = ({ label, cause }) => label === "unknown" && (cause || "cannot tell");

/** Returns the indices of the points that have no neighbour, and that a line would therefore not show. */
const findIsolatedPoints = ({ data }, series) =>
  data[series].flatMap((value, index, values) =>
    value != null && values[index - 1] == null && values[index + 1] == null ? [index] : [],
  );

/** Returns columns for uPlot: each row's midpoint, and then `getValues(row)`. `getValues({})` breaks the line at gaps. */
function buildColumns(rows, getValues, timeRange) {
  const createBreak = (time) => [time, ...getValues({})];
  const points = rows.flatMap((row, index) => {
    const followsGap = index > 0 && row.start - rows[index - 1].end > 2 * (row.end - row.start);
    const point = [(row.start + row.end) / 2, ...getValues(row)];
    return followsGap ? [createBreak(row.start), point] : [point];
  });
  if (timeRange) {
    points.unshift(createBreak(Math.min(timeRange[0], points[0]?.[0] ?? Infinity) - 1));
    points.push(createBreak(Math.max(timeRange[1], points.at(-1)[0]) + 1));
  }
  return createBreak(0).map((_, column) => points.map((point) => point[column] ?? null));
}

function setCanvasFont(context, textAlign) {
  Object.assign(context, { font: `${11 * devicePixelRatio}px Inter, sans-serif`, textAlign, textBaseline: "middle" });
}

/** Shades the unknown runs, and labels the machine's states along the top. */
function drawRuns(plot, { unknownRuns, stateRuns }) {
  const { ctx: context, bbox: box } = plot;
  const laneHeight = STATE_LANE_PX * devicePixelRatio;
  const drawRun = ({ start, end, text }, colour, top, height) => {
    const [left, right] = [start, end].map((time) =>
      clamp(plot.valToPos(time, "x", true), box.left, box.left + box.width),
    );
    context.fillStyle = colour;
    context.fillRect(left, top, Math.max(1, right - left - 1), height);
    context.fillStyle = AXIS.stroke;
    if (context.measureText(text).width < right - left - laneHeight / 2)
      context.fillText(text, left + laneHeight / 4, top + laneHeight / 2);
  };
  context.save();
  setCanvasFont(context, "left");
  for (const run of unknownRuns) drawRun(run, `${MUTED}26`, box.top, box.height);
  const states = [...new Set(stateRuns.map((run) => run.text))].sort();
  for (const run of stateRuns)
    drawRun(run, `${getSeriesColour(states.indexOf(run.text))}33`, box.top - laneHeight - 2, laneHeight);
  context.restore();
}

/**
 * Scores over time. `showRows` takes a model's rows, its threshold and any [first, last] times to show, and adds the
 * machine's speed and state. Alternatively `lines` are [name, colour], and `update` takes [times, ...series].
 */
export function createScoreChart({ lines, wallClock = true, height = 200, spanGaps, legend = true }, signal) {
  const timeAxis = wallClock ? WALL_CLOCK_AXIS : RECORDING_TIME_AXIS;
  const formatScore = createLegendFormat((score) => score.toFixed(2));
  const createSeries = (label, stroke, options) => ({
    label,
    stroke,
    spanGaps,
    width: 1.6,
    value: formatScore,
    ...options,
  });
  const thinLine = { points: NO_POINTS, width: 1.2 };
  const series = lines?.map(([label, stroke]) => createSeries(label, stroke)) ?? [
    createSeries("Score", BLUE, { fill: `${BLUE}14`, points: { show: true, filter: findIsolatedPoints } }),
    createSeries("Threshold", BAD, { ...thinLine, dash: [5, 4], spanGaps: true }),
    createSeries("Speed", WARN, {
      ...thinLine,
      scale: "rpm",
      value: createLegendFormat((rpm) => `${Math.round(rpm)} rpm`),
    }),
  ];
  let view = { unknownRuns: [], stateRuns: [], timeRange: null, hasSpeed: false };
  const getRangeFromZero = (_, low, high) => [Math.min(0, low ?? 0), 1.15 * Math.max(high ?? 1, 1e-3)];
  const speedAxis = {
    ...AXIS,
    scale: "rpm",
    side: 1,
    stroke: WARN,
    grid: { show: false },
    size: () => (view.hasSpeed ? 48 : 12),
    values: (_, marks) => (view.hasSpeed ? marks : []),
  };
  const options = {
    height,
    padding: [lines ? 8 : STATE_LANE_PX + 4, lines ? 16 : null, 0, 0],
    scales: {
      x: { ...timeAxis.scale, range: (_, low, high) => view.timeRange ?? [low, Math.max(high, low + 1)] },
      y: { range: getRangeFromZero },
      rpm: { range: getRangeFromZero },
    },
    cursor: { y: false, drag: { x: false } },
    legend: { show: legend },
    focus: { alpha: 0.15 },
    hooks: { drawAxes: [(plot) => drawRuns(plot, view)] },
    axes: [{ ...AXIS, values: timeAxis.values, space: 80, size: 28 }, { ...AXIS, size: 40 }, speedAxis],
    series: [{ label: "Time", value: timeAxis.value }, ...series],
  };
  const { element, update, getPlot } = createChart(options, signal);

  function showRows(rows, threshold, timeRange = null) {
    const hasSpeed = rows.some((row) => row.rpm != null);
    view = {
      unknownRuns: mergeRuns(rows, getUnknownCause),
      stateRuns: mergeRuns(rows, getContextLabel),
      timeRange,
      hasSpeed,
    };
    element.classList.toggle("no-speed", !hasSpeed);
    update(buildColumns(rows, (row) => [getUnknownCause(row) ? null : row.score, threshold, row.rpm], timeRange));
  }

  const focus = (index) => getPlot()?.setSeries(index < 0 ? null : index + 1, { focus: true });
  return { element, update, showRows, focus };
}

/**
 * A value over time with its interval and limits. `showRows` takes rows of {start, end, value, low, high}, up to two
 * limits, and any [first, last] times to show. `low` and `high` are optional.
 */
export function createIntervalChart(label, signal, { wallClock = true, height = 200 } = {}) {
  const timeAxis = wallClock ? WALL_CLOCK_AXIS : RECORDING_TIME_AXIS;
  const value = createLegendFormat(formatValue);
  const bound = { value, stroke: `${BLUE}55`, width: 0.5, points: NO_POINTS };
  const limit = { ...bound, label: "Limit", stroke: BAD, width: 1.2, dash: [5, 4], spanGaps: true };
  const hideEmptySeries = ({ root, data }) =>
    root.querySelectorAll(".u-series").forEach((legendRow, index) => {
      legendRow.hidden = data[index].every((item) => item == null);
    });
  let shownRange = null;
  const options = {
    height,
    padding: [8, 22, 0, 0],
    scales: { x: { ...timeAxis.scale, range: (_, low, high) => shownRange ?? [low, Math.max(high, low + 1)] } },
    cursor: { y: false, drag: { x: false } },
    bands: [{ series: [3, 2], fill: `${BLUE}22` }],
    axes: [
      { ...AXIS, values: timeAxis.values, space: 80, size: 28 },
      { ...AXIS, size: 52 },
    ],
    series: [
      { label: "Time", value: timeAxis.value },
      { label, value, stroke: BLUE, width: 1.6, points: { show: true, filter: findIsolatedPoints } },
      { ...bound, label: "Low" },
      { ...bound, label: "High" },
      limit,
      { ...limit },
    ],
    hooks: { draw: [hideEmptySeries] },
  };
  const { element, update } = createChart(options, signal);

  function showRows(rows, [firstLimit, secondLimit], timeRange = null) {
    shownRange = timeRange;
    update(buildColumns(rows, (row) => [row.value, row.low, row.high, firstLimit, secondLimit], timeRange));
  }

  return { element, showRows };
}

/** Returns the element of a chart of two spectra on a logarithmic frequency axis. */
export function createSpectrumChart({ hz, before_db, after_db }, [beforeLabel, afterLabel], signal, height = 220) {
  const createSeries = (label, stroke) => ({ label, stroke, value: formatDecibels, width: 1.3, points: NO_POINTS });
  const splits = (plot, _, low, high) => {
    const factors = plot.width < 110 * Math.log10(high / low) ? [1] : [1, 2, 5];
    const marks = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((decade) => factors.map((factor) => factor * decade));
    return high > 10 * low ? marks.filter((mark) => low <= mark && mark <= high) : computeTicks(low, high, 5).marks;
  };
  const options = {
    height,
    scales: { x: { time: false, distr: 3, range: (_, low, high) => [low, high] } },
    cursor: { y: false },
    axes: [
      { ...AXIS, size: 28, splits, filter: (_, marks) => marks, values: (_, marks) => marks.map(formatShortHertz) },
      { ...AXIS, size: 44 },
    ],
    series: [
      { label: "Frequency", value: createLegendFormat(formatHertz) },
      createSeries(beforeLabel, MUTED),
      createSeries(afterLabel, BAD),
    ],
  };
  const { element, update } = createChart(options, signal);
  const firstIndex = hz.findIndex((frequency) => frequency >= Math.min(40, hz.at(-1) / 100));
  update([hz, before_db, after_db].map((values) => values.slice(firstIndex)));
  return element;
}

/** Returns the position of the highest peak in bins [first, last], refined by a parabola through its neighbours. */
function findPeakBin(levelsDb, first, last) {
  let peak = clamp(first, 1, levelsDb.length - 2);
  for (let bin = peak; bin <= Math.min(last, levelsDb.length - 2); bin++) {
    if (levelsDb[bin] > levelsDb[peak]) peak = bin;
  }
  const [left, centre, right] = levelsDb.slice(peak - 1, peak + 2);
  const curvature = left - 2 * centre + right;
  return curvature < 0 ? peak + clamp((left - right) / (2 * curvature), -0.5, 0.5) : peak;
}

function drawHarmonicCursors(plot, fundamentalHz) {
  const { ctx: context, bbox: box, scales } = plot;
  const spacingPx = (box.width * fundamentalHz) / (scales.x.max - scales.x.min) / devicePixelRatio;
  if (!fundamentalHz) return;
  // Where the cursors would be too dense, only the fundamental's is drawn.
  const lastHarmonic = Math.min(scales.x.max / fundamentalHz, spacingPx < MIN_CURSOR_SPACING_PX ? 1 : Infinity);
  const numberStep = Math.ceil(MIN_NUMBER_SPACING_PX / spacingPx);
  context.save();
  setCanvasFont(context, "center");
  for (let harmonic = Math.max(1, Math.ceil(scales.x.min / fundamentalHz)); harmonic <= lastHarmonic; harmonic++) {
    const x = plot.valToPos(harmonic * fundamentalHz, "x", true);
    context.fillStyle = `${BAD}${harmonic === 1 ? "cc" : "55"}`;
    context.fillRect(x - devicePixelRatio / 2, box.top, devicePixelRatio, box.height);
    context.fillStyle = BAD;
    if ((harmonic - 1) % numberStep === 0) context.fillText(`${harmonic}×`, x, box.top - 8 * devicePixelRatio);
  }
  context.restore();
}

/**
 * A spectrum on a linear axis, with a cursor on each harmonic of the frequency given to `setFundamental`.
 * `levelsDb` has a value for each multiple of `binHz`. A click calls `onPick` with the nearest peak's frequency.
 */
export function createHarmonicChart(binHz, levelsDb, onPick, signal) {
  let fundamentalHz = 0;
  const pickPeak = (plot, event) => {
    const x = event.clientX - plot.over.getBoundingClientRect().left;
    const [first, last] = [x - SNAP_RADIUS_PX, x + SNAP_RADIUS_PX].map((position) =>
      Math.round(plot.posToVal(position, "x") / binHz),
    );
    onPick(binHz * findPeakBin(levelsDb, first, last));
  };
  const options = {
    height: 280,
    padding: [STATE_LANE_PX + 2, 16, 0, 0],
    scales: { x: { time: false } },
    cursor: { y: false },
    axes: [
      { ...AXIS, size: 28 },
      { ...AXIS, size: 44 },
    ],
    series: [
      { label: "Frequency", value: createLegendFormat((hz) => `${hz.toFixed(2)} Hz`) },
      { label: "Level", stroke: BLUE, value: formatDecibels, width: 1, points: NO_POINTS },
    ],
    hooks: {
      drawAxes: [(plot) => drawHarmonicCursors(plot, fundamentalHz)],
      ready: [(plot) => plot.over.addEventListener("click", (event) => event.detail < 2 && pickPeak(plot, event))],
    },
  };
  const { element, update, getPlot } = createChart(options, signal);

  function setMaxFrequency(maxHz) {
    const shownDb = levelsDb.slice(1, Math.round(maxHz / binHz) + 1); // Bin 0 holds only the offset.
    update([shownDb.map((_, index) => (index + 1) * binHz), shownDb]);
  }

  function setFundamental(hz) {
    fundamentalHz = hz;
    getPlot()?.redraw(false);
  }

  return { element, setMaxFrequency, setFundamental };
}

export const joinSeries = (tables) => uPlot.join(tables);
