// The list of models, and one model's card, evaluation, steps and outliers.

import { buildUrl, getJson, isUnfinished, poll, sendJson } from "../api.js";
import { buildExcerptUrl, createClipPlayer } from "../clip.js";
import { getLabelColour } from "../colours.js";
import { buildLink, createIcon, h, setChildren } from "../dom.js";
import { createFileMenu } from "../files.js";
import {
  capitalize,
  formatClock,
  formatCount,
  formatDuration,
  formatHertz,
  formatPercent,
  formatTimestamp,
  formatValue,
} from "../format.js";
import {
  renderCallout,
  renderCard,
  renderCrumb,
  renderEmptyState,
  renderFigures,
  renderHeading,
  renderPill,
  renderTable,
} from "../widgets.js";
import { restoreEntry } from "./bin.js";

const MAX_CLASS_PILLS = 6; // Two lines on a card.
const MAX_CONFUSION_CLASSES = 12; // A larger matrix is unreadable here; the report has it.
const POLL_INTERVAL_MS = 1000; // A training's stages last seconds.

export const MODEL_KINDS = {
  segmenter: {
    title: "Find events",
    symbol: "wave",
    purpose: "Finds and names each move or knock.",
    requirement: "Needs a few labelled events.",
  },
  classifier: {
    title: "Name the state",
    symbol: "model",
    purpose: "Says which state or fault a sound is.",
    requirement: "Needs a folder of sound for each.",
  },
  detector: {
    title: "Notice change",
    symbol: "pulse",
    purpose: "Flags whatever is unlike normal.",
    requirement: "Needs only normal sound.",
  },
  cycle: {
    title: "Supervise a cycle",
    symbol: "repeat",
    purpose: "Finds missing, extra, late and changed steps.",
    requirement: "Needs about 30 normal cycles.",
  },
  regressor: {
    title: "Estimate a value",
    symbol: "gauge",
    purpose: "Estimates a number, such as speed or load.",
    requirement: "Needs a table of measured values.",
  },
};

export const renderTrainButton = (text = "Train a model") =>
  h("a.button.primary", { href: buildLink("train") }, createIcon("plus"), text);

const formatBandLimit = (card) => formatHertz(card.listens_to_hz ?? card.max_hz);
const sumValues = (values) => Object.values(values).reduce((sum, value) => sum + value, 0);

export function renderModelSummary({ name, card }) {
  const labels = card.classes ?? (card.kind === "regressor" ? [card.target] : ["normal", "anomalous"]);
  const omittedCount = labels.length - MAX_CLASS_PILLS;
  const title = h("div", h("b", name), h("small", `${capitalize(card.kind)} · up to ${formatBandLimit(card)}`));
  return [
    h("header.titled", h("span.symbol", createIcon(MODEL_KINDS[card.kind].symbol)), title),
    h(
      ".pills",
      labels.slice(0, MAX_CLASS_PILLS).map((label) => renderPill(label)),
      omittedCount > 0 && renderPill(`+${omittedCount}`),
    ),
  ];
}

export async function showModelsPage(page, _, { signal }) {
  const list = h("div");
  const notices = h(".notes");
  const below = "Each is one .ear file in the folder, which the command line and the monitor can use too.";
  setChildren(page, renderHeading("Models", { below, actions: renderTrainButton() }), notices, list);
  const emptyState = renderEmptyState(
    "model",
    "No models yet",
    "Training takes seconds and ends with a test on sound that the model has not heard.",
    renderTrainButton("Train the first"),
  );
  let shownState;
  const updatePage = async () => {
    const trainings = (await getJson("jobs")).filter((job) => job.kind === "train");
    // A failure is shown until it is dismissed, or until that model is trained again.
    const latestJobs = Map.groupBy(trainings, (job) => job.request.name)
      .values()
      .map(([job]) => job);
    const jobs = latestJobs.filter((job) => isUnfinished(job) || job.state === "failed").toArray();
    const state = JSON.stringify([trainings[0]?.id, jobs.map((job) => [job.id, job.state, job.stage])]);
    if (state === shownState) return;
    const models = await getJson("models");
    shownState = state;
    setChildren(
      notices,
      jobs.map((job) => renderTrainingNotice(job, updatePage)),
    );
    setChildren(list, models.length ? h(".grid", models.map(renderModelTile)) : emptyState);
  };
  await poll(updatePage, POLL_INTERVAL_MS, signal);
}

function renderTrainingNotice(job, onDismiss) {
  const { name } = job.request;
  if (isUnfinished(job)) {
    return renderCallout(
      [`${name}: ${job.stage.toLowerCase()}. `, h("a", { href: buildLink("train", { job: job.id }) }, "Follow it")],
      "info",
    );
  }
  const dismissNotice = () => sendJson("DELETE", buildUrl("jobs", job.id, "result")).then(onDismiss);
  return renderCallout(
    [
      `Training ${name} failed (started ${formatTimestamp(job.began)}). ${job.error} `,
      h("button.text", { onclick: dismissNotice }, "Dismiss"),
    ],
    "bad",
  );
}

function renderModelTile(model) {
  if (model.error) return renderCard(model.name, renderCallout(model.error, "bad"));
  const figures = model.evaluation?.figures.slice(0, 2) ?? [];
  const untestedText = model.evaluation ? "Not tested as it is" : "Not evaluated here";
  return h(
    "a.card.model",
    { href: buildLink("model", { name: model.name }) },
    renderModelSummary(model),
    figures.length > 0 && renderFigures(figures),
    h(
      "footer",
      h("span", figures.length ? "On sound that it has not heard" : untestedText),
      h("small", formatTimestamp(model.modified)),
    ),
  );
}

export async function showModelPage(page, { name }, context) {
  const [model, binEntries] = await Promise.all([getJson("models", name), getJson("bin")]);
  const { card, evaluation, outliers } = model;
  const previous = binEntries.find((entry) => entry.kind === "model" && entry.name === name);
  const onChange = (newName) => location.replace(newName ? buildLink("model", { name: newName }) : buildLink("models"));
  const heading = renderHeading(name, {
    above: renderCrumb("Models", buildLink("models")),
    below: `${MODEL_KINDS[card.kind].purpose} Saved ${formatTimestamp(model.modified)} as ${model.path}.`,
    actions: [
      h("a.button", { href: buildUrl("models", name, "file"), download: "" }, createIcon("download"), "Download"),
      h("a.button.primary", { href: buildLink("diagnose", { model: name }) }, createIcon("pulse"), "Diagnose with it"),
      createFileMenu("models", name, { onChange }),
    ],
  });
  const restorePrevious = () => restoreEntry(previous).then(() => showModelPage(page, { name }, context));
  const restoreButton = h("button.text", { onclick: restorePrevious }, "Go back to that one");
  const learned = evaluation?.learned?.filter((part) => !evaluation.warnings.includes(part)) ?? [];
  const renderLearnedPart = (part) =>
    Array.isArray(part) ? renderTable(part[0].map(capitalize), part[1]) : h("p", part);
  const untestedNotice = h(
    "p.muted",
    "This model has no evaluation here. One that is trained on these pages ends with a test; for any other, run ",
    h("code", "machinear evaluate"),
    ".",
  );
  const cards = [
    renderCard("On sound that it has not heard", evaluation ? renderEvaluation(name, evaluation) : untestedNotice),
    card.programs && renderCard("Steps of a cycle", card.programs.map(renderProgram)),
    outliers.length > 0 && renderOutliers(outliers, card.channel, context.signal),
    learned.length > 0 && renderCard("What it learned", learned.map(renderLearnedPart)),
  ];
  setChildren(
    page,
    heading,
    previous?.replaced &&
      renderCallout([`It replaced another ${formatTimestamp(previous.time)}. `, restoreButton], "info"),
    h(".split", h("div", cards), renderModelCard(card)),
  );
}

function renderModelCard(card) {
  const [noun, examples] =
    Object.entries({ cycle: card.cycles, event: card.events, piece: card.clips }).find(([, value]) => value != null) ??
    [];
  const properties = [
    ["Kind", capitalize(card.kind)],
    ["Recipe", card.recipe],
    ["Learnt from", noun && formatCount(typeof examples === "object" ? sumValues(examples) : examples, noun)],
    ["Estimates", card.kind === "regressor" && `${card.target}, from ${card.range.map(formatValue).join(" to ")}`],
    ["Labelled sound", card.labelled_s && formatDuration(card.labelled_s)],
    ["Piece length", card.piece_s && formatDuration(card.piece_s)],
    ["Listens up to", formatBandLimit(card)],
    ["Needs a rate of", `${formatHertz(2 * card.max_hz)} or more`],
    ["False alarms set for", card.false_alarms && `${+(100 * card.false_alarms).toPrecision(2)}%`],
    ["Threshold", card.threshold],
    ["Speeds", card.rpm && `${[...new Set(card.rpm.map(Math.round))].join(" to ")} rpm`],
    ["States", card.states?.join(", ")],
    ["Channel", card.channel],
    ["Classes", card.classes?.join(", ")],
  ];
  const items = properties.filter(([, value]) => value).map(([term, value]) => h("div", h("dt", term), h("dd", value)));
  return renderCard("Model card", h("dl.properties", items));
}

function renderProgram({ duration_s: durationS, steps }, programIndex, programs) {
  const renderStep = ({ name, start_s: startS, end_s: endS }, index) => {
    const style = {
      left: `${(100 * startS) / durationS}%`,
      width: `${(100 * (endS - startS)) / durationS}%`,
      background: getLabelColour(index),
    };
    return h("li", { style, title: `${name}: ${formatDuration(endS - startS)}` }, name);
  };
  const prefix = programs.length > 1 ? `Program ${programIndex + 1}: ` : "";
  return [
    h("small", `${prefix}${formatCount(steps.length, "step")} in ${formatDuration(durationS)}`),
    h("ol.program", steps.map(renderStep)),
  ];
}

function renderOutliers(outliers, modelChannel, signal) {
  const renderOutlier = (row) => {
    const position = `${row.path || row.name || "Sound in memory"} at ${formatClock(row.start, 1)}`;
    const change = row.change && ` · ${row.change}`;
    if (!row.path) return h("small", position, change);
    const container = h("div");
    getJson("recordings", row.path, { id: row.id }).then(
      (info) => {
        const channel =
          info.channel_names.indexOf(modelChannel) + 1 || Math.min(Number(modelChannel), info.channels) || info.channel;
        const caption = [
          h("a", { href: buildLink("listen", { path: info.path, at: row.start, channel }) }, position),
          change,
        ];
        setChildren(container, createClipPlayer(buildExcerptUrl({ ...row, channel }), signal, { caption, height: 26 }));
      },
      () => setChildren(container, h("small", position, change)),
    );
    return container;
  };
  return renderCard(
    ["Left out of training", renderPill(formatCount(outliers.length, "outlier"), "warn")],
    h("p.muted", "These were unlike the rest of the normal sound, so the model did not learn them and may flag them."),
    h(".outliers", outliers.map(renderOutlier)),
  );
}

function renderEvaluation(name, { figures, held_out: heldOut, warnings, table, scores, report = true }) {
  const reportLink = h(
    "a",
    { href: buildUrl("models", name, "report"), target: "_blank" },
    "Open the full report, with plots and the worst mistakes",
  );
  return [
    figures.length > 0 && renderFigures(figures),
    h("p.muted", heldOut),
    warnings.map((warning) => renderCallout(warning)),
    table && renderTable(table[0].map(capitalize), table[1]),
    scores.confusion && scores.classes.length <= MAX_CONFUSION_CLASSES && renderConfusionMatrix(scores),
    report && h("p", reportLink),
  ];
}

function renderConfusionMatrix({ classes, confusion }) {
  const renderCell = (count, rowTotal) => {
    const fraction = count / (rowTotal || 1);
    const style = {
      background: `rgb(31 111 235 / ${0.04 + 0.9 * fraction})`,
      color: fraction > 0.55 ? "#fff" : "inherit",
    };
    return h("span.cell", { style, title: formatPercent(fraction) }, count);
  };
  const lines = confusion.map((counts, index) => [
    classes[index],
    ...counts.map((count) => renderCell(count, sumValues(counts))),
  ]);
  return h(".confusion", renderTable(["Truth", ...classes.map((name) => `heard as ${name}`)], lines));
}
