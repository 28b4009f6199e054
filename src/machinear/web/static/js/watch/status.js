// Derives the text and tone shown for each sensor and for the plant. Green requires current evidence of health.

import { capitalize, formatCount, formatDuration, formatPrediction, formatValue, isUnknown } from "../format.js";
import { renderPill, renderVerdict } from "../widgets.js";

export const POLL_INTERVAL_MS = 1000;
export const SLOW_POLL_INTERVAL_MS = 10000;

const CONDITIONS = {
  starting: { text: "Starting", tone: "info" },
  waiting: { text: "Nothing heard yet", tone: "warn" },
  learning: { text: "Learning", tone: "info" },
  watching: { text: "Watching", tone: "good" },
  unsure: { text: "Cannot tell", tone: "warn" },
  off: { text: "Machine off", tone: "" },
  deaf: { text: "No sound", tone: "bad" },
  dead: { text: "No contact", tone: "bad" },
  stopped: { text: "Monitor stopped", tone: "warn" },
  finished: { text: "Replay ended", tone: "" },
};
const TONE_GROUPS = { good: "well", info: "too early to tell", warn: "to check", bad: "not heard", "": "off" };
const STATES_WITHOUT_AUDIO = ["dead", "stopped", "finished", "deaf", "waiting"];
const MAX_LIVE_AGE_S = 120; // A recorder's files arrive up to about this late.
const FINAL_ROW_AGE_S = 10; // A row this old has no successor in sight, so no alarm rule will settle it.
const DEFAULT_TIMEOUT_S = 3600; // For a status that an older release wrote without `timeout_s`.

/** Returns the status to show once the server has stopped answering. */
export const markDisconnected = (sensor) => ({ ...sensor, state: "dead", detail: "" });

export const isLive = ({ state }) => !STATES_WITHOUT_AUDIO.includes(state);

/** Returns how long before `now` a time was, or "" if it counts as live. Both are Unix times on the server's clock. */
export const formatAge = (time, now) => (now - time > MAX_LIVE_AGE_S ? `${formatDuration(now - time)} ago` : "");

export const getEndTime = (row) => row.time + row.end - row.start;

export const getNewestRowTime = ({ latest }) => Math.max(...Object.values(latest).map(getEndTime));

/** Returns whether a sensor's newest rows still describe its machine. */
export function isCurrent(sensor, now) {
  const maxAgeS = (sensor.timeout_s ?? DEFAULT_TIMEOUT_S) + MAX_LIVE_AGE_S;
  return isLive(sensor) && (!Object.keys(sensor.latest).length || now - getNewestRowTime(sensor) < maxAgeS);
}

export const listModelsWithRows = (sensor) => sensor.models.filter((model) => model.kind !== "wear");

/** Returns a regressor's limits that are set. */
export const listLimits = (model) => [model.min_value, model.max_value].filter((limit) => limit != null);


/** Returns whether a row has a regressor's estimate. One outside the learned range is unknown, but still a value. */
export const hasValidValue = ({ value, label, cause }) =>
  value != null && (!isUnknown(label) || cause === "out of range");

/** Returns a row's result in a few words: a label with its score, or a regressor's value with its interval. */
export function formatRow(row) {
  if (!hasValidValue(row)) return formatPrediction(row);
  if (isUnknown(row.label)) return `${formatValue(row.value)} (${row.cause})`;
  return `${formatValue(row.value)} (${formatValue(row.low)} to ${formatValue(row.high)})`;
}

export const formatLevel = (sensor) =>
  isLive(sensor) && sensor.level_db != null ? `${Math.round(sensor.level_db)} dB` : "";

/** Returns whether a model can raise an alarm, and so says something about the machine's health. */
function canDetectFault(model) {
  if (model.kind === "regressor") return listLimits(model).length > 0;
  if (!["segmenter", "classifier"].includes(model.kind) || !model.alarm_on) return true;
  return model.alarm_on.some((label) => label !== "unknown");
}

/** Returns the condition that keeps a watching sensor from being shown as healthy, or null. */
function findWarning(sensor, now) {
  const { models, latest } = sensor;
  if (!Object.keys(latest).length) return { text: "Nothing judged yet", tone: "info" };
  if (!isCurrent(sensor, now)) return { text: "Nothing recent", tone: "warn" };
  if (!models.some(canDetectFault)) {
    const hasRegressor = models.some(({ kind }) => kind === "regressor");
    return { text: hasRegressor ? "No limits set" : "Names sounds only", tone: "warn" };
  }
  const finalResults = models
    .map((model) => ({ ...model, row: latest[model.name] }))
    .filter(({ kind, row }) => row && !["segmenter", "wear"].includes(kind) && now - getEndTime(row) > FINAL_ROW_AGE_S);
  if (finalResults.some(({ row }) => isUnknown(row.label))) return CONDITIONS.unsure;
  if (sensor.alarms) return null;
  const isUnusual = ({ row, alarm_on = [], min_value, max_value }) =>
    ["anomalous", ...alarm_on].includes(row.label) ||
    row.value < (min_value ?? -Infinity) ||
    row.value > (max_value ?? Infinity);
  return finalResults.some(isUnusual) ? { text: "Last sound was unusual", tone: "warn" } : findWearWarning(sensor);
}

function findWearWarning({ models, moves }) {
  const { ok = 0, learning = 0, unknown = 0, ...changed } = moves;
  const changedCount = Object.values(changed).reduce((sum, moveCount) => sum + moveCount, 0);
  if (changedCount) return { text: `${formatCount(changedCount, "move")} to watch`, tone: "warn" };
  if (unknown) return { text: `Cannot tell ${formatCount(unknown, "move")}`, tone: "warn" };
  if (learning) return { text: `Learning ${formatCount(learning, "move")}`, tone: "info" };
  return !ok && models.some(({ kind }) => kind === "wear") ? { text: "No move heard yet", tone: "info" } : null;
}

/** Returns a sensor's {text, tone}, apart from its alarms. */
export function getCondition(sensor, now) {
  if (sensor.state === "learning" && !sensor.heard) return CONDITIONS.waiting;
  if (sensor.state !== "watching") return CONDITIONS[sensor.state] ?? { text: capitalize(sensor.state), tone: "warn" };
  return findWarning(sensor, now) ?? CONDITIONS.watching;
}

export const renderStatePills = ({ alarmCount, text, tone }) => [
  alarmCount > 0 && renderPill(formatCount(alarmCount, "alarm"), "bad solid"),
  (!alarmCount || tone !== "good") && renderPill(text, tone),
];

/** Returns a sentence such as "5 sensors: 1 in alarm, 4 well." */
export function summarizeSensors(sensors, now) {
  const conditions = sensors.map((sensor) => getCondition(sensor, now));
  const texts = new Set(conditions.map(({ text }) => text.toLowerCase()));
  const groups = Map.groupBy(conditions, ({ tone }, index) => (sensors[index].alarms ? "in alarm" : TONE_GROUPS[tone]));
  const isUniform = texts.size === 1 && !(groups.has("in alarm") && texts.has("watching"));
  const parts = isUniform ? [...texts] : [...groups].map(([name, members]) => `${members.length} ${name}`);
  return `${formatCount(sensors.length, "sensor")}: ${parts.join(", ")}.`;
}

/** Returns the plant's banner. With `isDisconnected`, the overview is only the last one that was received. */
export function renderPlantVerdict({ now, sensors, counts }, isDisconnected) {
  if (isDisconnected || (sensors.length && sensors.every(({ state }) => state === "dead"))) {
    const lastKnown = counts.active
      ? ` When it last responded, it had ${formatCount(counts.active, "active alarm")}.`
      : "";
    const detail = `The monitor does not respond, so the state of the machines and microphones is unknown.${lastKnown}`;
    return renderVerdict("bad", "No contact with the monitor", detail);
  }
  const details = [
    counts.unacknowledged > 0 && `${formatCount(counts.unacknowledged, "alarm")} not yet acknowledged.`,
    counts.shelved > 0 && `${formatCount(counts.shelved, "alarm")} shelved.`,
    sensors.length > 0 && summarizeSensors(sensors, now),
  ];
  const { tone, text } = getPlantCondition(sensors, counts, now);
  return renderVerdict(tone, text, details.filter(Boolean).join(" "));
}

function getPlantCondition(sensors, counts, now) {
  if (counts.active) return { text: formatCount(counts.active, "active alarm"), tone: "bad" };
  if (sensors.some(({ state, moves }) => state === "watching" && moves.watch)) {
    return { text: "A move is changing", tone: "warn" };
  }
  const tones = sensors.map((sensor) => getCondition(sensor, now).tone);
  const healthyCount = tones.filter((tone) => tone === "good").length;
  const offCount = sensors.filter(({ state }) => state === "off").length;
  if (!sensors.length || healthyCount + offCount < sensors.length) {
    if (sensors.length && tones.every((tone) => tone === "good" || tone === "info")) {
      return { text: "Too early to tell", tone: "info" };
    }
    return { text: `${healthyCount ? "Not every" : "No"} machine is known to be well`, tone: "warn" };
  }
  if (counts.unacknowledged) return { text: "No alarm is active now", tone: "warn" };
  return healthyCount ? { text: "Everything sounds normal", tone: "good" } : { text: "The machines are off", tone: "" };
}
