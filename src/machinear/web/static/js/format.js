// Formatting and parsing of numbers, times and names.

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatValue = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
export const formatHertz = (hz) => (hz >= 1000 ? `${+(hz / 1000).toFixed(2)} kHz` : `${Math.round(hz)} Hz`);
export const formatShortHertz = (hz) => (hz >= 1000 ? `${+(hz / 1000).toFixed(2)}k` : `${Math.round(hz)}`);
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const getBasename = (path) => path.split("/").at(-1);
export const getDirname = (path) => path.split("/").slice(0, -1).join("/");
export const joinPath = (directory, name) => (directory ? `${directory}/${name}` : name);

/** Removes invisible characters and repeated spaces from a typed name, as the server does. */
export const normalizeName = (name) =>
  name
    .replace(/[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]/g, "")
    .normalize()
    .trim()
    .replace(/\s+/g, " ");

/** Formats a position in a recording: 1:02:03.45, or 2:03.45 in the first hour. */
export function formatClock(seconds, decimals = 0) {
  const rounded = +Math.max(0, seconds).toFixed(decimals);
  const hours = Math.floor(rounded / 3600);
  const minutes = Math.floor(rounded / 60) % 60;
  const secondsText = (rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  return `${hours ? `${hours}:${String(minutes).padStart(2, "0")}` : minutes}:${secondsText}`;
}

/** Parses "90.5", "1:30,5" or "1:00:00" as seconds, and anything else as NaN. */
export function parseClock(text) {
  if (!/^\s*(\d+:){0,2}\d+([.,]\d*)?\s*$/.test(text)) return NaN;
  return text
    .replace(",", ".")
    .split(":")
    .reduce((total, part) => 60 * total + Number(part), 0);
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${+seconds.toPrecision(seconds < 10 ? 2 : 3)} s`;
  if (seconds < 5400) return `${+(seconds / 60).toFixed(seconds < 600 ? 1 : 0)} min`;
  return seconds < 172800 ? `${+(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

export function formatBytes(size) {
  const exponent = clamp(Math.floor(Math.log10(size || 1) / 3), 0, 4);
  return `${+(size / 1000 ** exponent).toPrecision(3)} ${["bytes", "kB", "MB", "GB", "TB"][exponent]}`;
}

/** Formats a Unix time in seconds, with its date unless that is today. */
export function formatTimestamp(seconds) {
  const date = new Date(1000 * seconds);
  const now = new Date();
  const time = date.toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  if (date.toDateString() === now.toDateString()) return `today ${time}`;
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return `${date.toLocaleDateString([], { day: "numeric", month: "short", year })} ${time}`;
}

export const isUnknown = (label) => label === "unknown" || label === "unsure";

/** Formats a row's label and score. An unknown row gets its cause, and no score. */
export function formatPrediction({ model, label, verdict = label, score, threshold, cause }) {
  if (isUnknown(label) || score == null) return cause ? `cannot tell (${cause})` : "cannot tell";
  return `${verdict}, ${threshold == null && model !== "chatter" ? formatPercent(score) : score.toFixed(2)}`;
}

/** Formats the machine's speed and state, omitting each that is unknown. */
export const formatContext = ({ rpm, state }) =>
  [rpm != null && `${Math.round(rpm).toLocaleString("en")} rpm`, state].filter(Boolean).join(" · ");

/** Returns at most `maxCount` axis `marks` from `low` to `high`, and their `step`: one of `steps`, or a round number. */
export function computeTicks(low, high, maxCount, steps = []) {
  const minStep = (high - low) / maxCount;
  const decade = 10 ** Math.floor(Math.log10(minStep));
  const step = [...steps, ...[1, 2, 5, 10].map((factor) => factor * decade)].find((size) => size >= minStep);
  const marks = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) marks.push(index * step);
  return { step, marks };
}
