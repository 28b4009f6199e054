// Running a model on a recording, and showing its timeline and explanation.

import { openAdaptationDialog } from "../adapt.js";
import { followJob, getJson } from "../api.js";
import { createIntervalChart, createScoreChart, createSpectrumChart, mergeRuns } from "../charts.js";
import { buildExcerptUrl, createClipPlayer } from "../clip.js";
import { getLabelColour, getStateColour } from "../colours.js";
import { buildLink, h, setChildren } from "../dom.js";
import {
  capitalize,
  formatClock,
  formatContext,
  formatCount,
  formatDuration,
  formatPercent,
  formatValue,
  getBasename,
  getDirname,
} from "../format.js";
import { bindKeys, createDeck, listViewerKeys, renderKeyHint } from "../listen/deck.js";
import { drawSpan, drawStrip, findOverlapping, listAbbreviations } from "../listen/spans.js";
import { Viewer } from "../listen/viewer.js";
import {
  acceptDrops,
  createFileChooser,
  createJobPanel,
  listDirectoryChoices,
  listRecordingChoices,
  openJob,
  renderCallout,
  renderCard,
  renderCrumb,
  renderEmptyState,
  renderHeading,
  renderJobHistory,
  renderMeter,
  renderPill,
  renderSelect,
  renderSwatch,
  renderTable,
  renderVerdict,
  uploadRecordings,
} from "../widgets.js";
import { renderModelSummary, renderTrainButton } from "./models.js";

const UPLOAD_DIRECTORY = "diagnosed";
const MAX_LISTED_CYCLES = 200; // Keeps the page responsive for a whole shift.
const ROW_NOUNS = { segmenter: "event", cycle: "cycle" };

export default async function showDiagnosePage(page, { job: jobId, model: modelName }, { signal, workspace }) {
  if (jobId) return showDiagnosis(page, jobId, signal);
  const [allModels, recordings, jobs] = await Promise.all([getJson("models"), getJson("recordings"), getJson("jobs")]);
  const models = allModels.filter((model) => !model.error && (!modelName || model.name === modelName));
  const below = `Drop a recording on a model to hear what it makes of it. The recording is kept in “${UPLOAD_DIRECTORY}”.`;
  const advice = "A few minutes of normal sound are enough to train one that notices change.";
  const describeBatch = ({ model, data }) =>
    `${data.length > 1 ? formatCount(data.length, "unit") : data[0] || "Everything"} · ${model}`;
  return setChildren(
    page,
    renderHeading("Diagnose", { below }),
    models.length
      ? h(
          ".grid",
          models.map((model) => renderDropTarget(model, recordings, workspace)),
        )
      : renderEmptyState("pulse", "Diagnosis needs a model", advice, renderTrainButton()),
    renderJobHistory("Earlier batches", jobs, "inspect", describeBatch),
    renderJobHistory("Earlier diagnoses", jobs, "diagnose", ({ model, path }) => `${path} · ${model}`),
  );
}

/** A detector also accepts several recordings or a directory, as units to pass or fail. */
function renderDropTarget(model, recordings, workspace) {
  const notes = h(".notes");
  const canInspect = model.card.kind === "detector";
  const startJob = (kind, request) =>
    openJob(kind, { model: model.name, ...request }).catch((error) =>
      setChildren(notes, renderCallout(error.message, "bad")),
    );
  const handleFiles = async (files) => {
    if (files.length > 1 && !canInspect) return setChildren(notes, renderCallout("Drop one recording at a time."));
    const data = (await uploadRecordings(files, UPLOAD_DIRECTORY, notes, workspace.max_upload_bytes)).map(
      ({ path }) => path,
    );
    if (!data.length) return null;
    if (files.length === 1) return startJob("diagnose", { path: data[0] });
    if (data.length === files.length) return startJob("inspect", { data });
    // The user must see that a unit failed to upload before the others are shown as passing.
    return notes.append(
      h("button", { onclick: () => startJob("inspect", { data }) }, `Inspect the other ${data.length}`),
    );
  };
  const renderPicker = (label, prompt, choices, onPick) => {
    const onchange = ({ target }) => target.selectedIndex && onPick(target.value);
    return renderSelect([["", prompt], ...choices], { "aria-label": label, hidden: !choices.length, onchange });
  };
  const pickers = [
    renderPicker(
      "A recording in the folder",
      "or pick one from the folder…",
      listRecordingChoices(recordings),
      (path) => startJob("diagnose", { path }),
    ),
    canInspect &&
      renderPicker("A folder of units", "or pass or fail a whole folder…", listDirectoryChoices(recordings), (name) =>
        startJob("inspect", { data: [name] }),
      ),
  ];
  const dropZone = h(
    ".drop",
    h("span.muted", canInspect ? "Drop a recording here, or one for each unit" : "Drop a recording here"),
    createFileChooser(canInspect ? "Choose files" : "Choose a file", handleFiles, {
      multiple: canInspect,
      selector: "button",
    }),
  );
  const card = h(
    "section.card.model",
    { "aria-label": model.name },
    renderModelSummary(model),
    dropZone,
    pickers,
    notes,
  );
  return acceptDrops(card, handleFiles);
}

function showDiagnosis(page, jobId, signal) {
  const jobPanel = createJobPanel();
  const header = h("div");
  const body = h("div");
  setChildren(page, header, jobPanel.element, body);
  return followJob(jobId, signal, async (job) => {
    const { path = "Diagnosis", id, model } = job.request ?? {};
    if (!header.firstChild) {
      const above = renderCrumb("Diagnose", buildLink("diagnose"));
      const actions = h("a.button", { href: buildLink("diagnose") }, "Diagnose another");
      setChildren(header, renderHeading(getBasename(path), { above, below: model && `As heard by ${model}`, actions }));
    }
    jobPanel.show(job);
    if (job.state !== "done") return;
    const { tone, headline, detail, channel } = job.result;
    await getJson("recordings", path, { id }).then(
      (info) => setChildren(body, renderDiagnosis(job, { ...info, channel }, signal)),
      (error) => setChildren(body, renderVerdict(tone, headline, detail), renderCallout(error.message)),
    );
  });
}

function renderDiagnosis({ request, result }, info, signal) {
  const { kind, threshold, rows, shares: totals, findings, steps } = result;
  const labels = totals.map(({ label }) => label).sort();
  const healthyLabels = totals.filter(({ healthy }) => healthy).map(({ label }) => label);
  const getColour = (label) => getStateColour(label, labels, healthyLabels);
  const stepNames = [...new Set(steps?.map(({ label }) => label))];
  const getStepColour = (name) => getLabelColour(stepNames.indexOf(name));
  const viewer = new Viewer(info, signal);
  viewer.layer = createTimelineLayer(viewer, listTimelineSpans(result, getColour, getStepColour));
  viewer.setRange(0, steps && rows.length > 8 ? rows[8].start : Infinity);
  bindKeys(listViewerKeys(viewer), signal);

  const renderShowButton = (row) => {
    const revealRow = () => {
      viewer.reveal(row);
      viewer.player.seek(row.start);
      viewer.canvas.scrollIntoView({ block: "center" });
    };
    return h("button.small.plain", { onclick: revealRow }, "Show");
  };
  const describeScore = (row) => {
    if (row.label === "unknown") return null;
    if (kind === "regressor") return `90% interval ${formatValue(row.low)} to ${formatValue(row.high)}`;
    return threshold == null
      ? `${formatPercent(row.score)} sure`
      : `${(row.score / threshold).toFixed(1)}× the threshold`;
  };
  const renderFinding = (row) => {
    const caption = [row.why, `at ${formatClock(row.start, 1)}`, describeScore(row), formatContext(row)]
      .filter(Boolean)
      .join(" · ");
    const label = kind === "regressor" ? `${result.target}: ${formatValue(row.value)}` : row.label;
    return h(
      "section.card",
      h("h2", row.change ? capitalize(row.change) : [renderSwatch(getColour(row.label)), label], renderShowButton(row)),
      row.spectra && createSpectrumChart(row.spectra, ["Normal", "Heard"], signal, 180),
      createClipPlayer(buildExcerptUrl({ ...row, path: info.path, id: info.id, channel: info.channel }), signal, {
        caption,
      }),
    );
  };
  const listTotalCells = ({ label, count, seconds }) => [
    h("span.named", renderSwatch(getColour(label)), label),
    formatCount(count, ROW_NOUNS[kind] ?? "piece"),
    formatDuration(seconds),
    renderMeter(seconds / info.duration_s, getColour(label)),
  ];
  const selectNormalRecordings = async () => {
    const siblings = (await getJson("recordings")).filter(
      ({ path }) => path !== info.path && getDirname(path) === getDirname(info.path),
    );
    const paths = [info.path, ...listRecordingChoices(siblings).map(([path]) => path)];
    const candidates = paths.map((path) => ({ value: path, text: getBasename(path), checked: path === info.path }));
    await openAdaptationDialog(request, candidates, () => openJob("diagnose", request), signal);
  };

  const adaptButton =
    result.can_adapt && result.tone !== "good" && h("button", { onclick: selectNormalRecordings }, "This is normal");
  const legend = [
    renderKeyHint(["Space"], "play"),
    renderKeyHint(["+", "−"], "zoom"),
    renderKeyHint(["←", "→"], "move"),
  ];
  const totalsCard =
    totals.length > 0 && renderCard("In all", renderTable(["Label", "Count", "Time", ""], totals.map(listTotalCells)));
  const chartCard = renderChartCard(result, signal);
  return [
    renderVerdict(result.tone, result.headline, result.detail, adaptButton),
    h(".short", createDeck(viewer, { legend })),
    chartCard ? h(".split", chartCard, totalsCard) : totalsCard,
    steps &&
      rows.length > 0 &&
      h(".split", renderCycleTable(rows, renderShowButton), renderStepTable(steps, getStepColour)),
    findings.length > 0 && [
      h("h2.section", threshold == null ? "Hear for yourself" : "What changed"),
      h(".grid", { class: threshold == null ? "" : "broad" }, findings.map(renderFinding)),
    ],
  ];
}

function renderChartCard({ kind, rows, threshold, target }, signal) {
  const options = { wallClock: false, height: 190 };
  if (rows.length < 2) return null;
  if (kind === "regressor") {
    const chart = createIntervalChart(target, signal, options);
    chart.showRows(
      rows.map((row) => (row.label === "unknown" ? { start: row.start, end: row.end } : row)),
      [],
    );
    return renderCard(`${target}, with its 90% interval`, chart.element);
  }
  if (threshold == null) return null;
  const chart = createScoreChart(options, signal);
  chart.showRows(rows, threshold);
  return renderCard("Distance from normal", chart.element);
}

function renderCycleTable(rows, renderShowButton) {
  const { anomalous = [], unknown = [], normal = [] } = Object.groupBy(rows, ({ label }) => label);
  const tones = { anomalous: "bad solid", unknown: "warn", normal: "good" };
  const lines = [...anomalous, ...unknown, ...normal]
    .slice(0, MAX_LISTED_CYCLES)
    .map((row) => [
      renderPill(capitalize(row.label), tones[row.label]),
      `${formatClock(row.start, 1)} · ${formatDuration(row.end - row.start)}`,
      renderShowButton(row),
      capitalize(row.change),
    ]);
  const title = [
    "Cycles",
    rows.length > lines.length && h("small", `${lines.length} of ${rows.length.toLocaleString("en")}`),
  ];
  return renderCard(title, h(".units.cycles", renderTable(["Verdict", "Start and length", "", "What changed"], lines)));
}

function renderStepTable(steps, getStepColour) {
  const lines = [...Map.groupBy(steps, ({ label }) => label)].map(([name, occurrences]) => {
    const durationsS = occurrences.map(({ start, end }) => end - start).sort((a, b) => a - b);
    return [
      h("span.named", renderSwatch(getStepColour(name)), name),
      occurrences.length,
      formatDuration(durationsS[durationsS.length >> 1]),
      occurrences.filter(({ change }) => change).length,
    ];
  });
  return renderCard("Steps", renderTable(["Step", "Count", "Median", "Changed"], lines));
}

/** Returns the spans to draw, as layers of ordered {start, end, label, colour, framed}. The first is in the overview. */
function listTimelineSpans({ kind, rows, steps }, getColour, getStepColour) {
  const styleSpan = (span) => ({
    ...span,
    colour: getColour(span.label),
    framed: kind === "segmenter" || span.label === "anomalous",
  });
  if (kind === "segmenter") return [rows.map(styleSpan)];
  if (kind === "cycle") {
    const stepSpans = steps.map((step) => ({
      ...step,
      colour: step.change ? getColour("anomalous") : getStepColour(step.label),
      framed: false,
      text: [step.label, step.label.split(" ").at(-1)],
    }));
    // The steps would cover the text of their cycle.
    const cycleSpans = rows.filter(({ label }) => label !== "normal").map((row) => ({ ...styleSpan(row), text: [] }));
    return [cycleSpans, stepSpans];
  }
  if (kind === "regressor")
    return [
      rows.map((row) => ({ ...styleSpan(row), text: row.label === "unknown" ? null : [formatValue(row.value)] })),
    ];
  return [mergeRuns(rows, ({ label }) => label).map(({ start, end, text }) => styleSpan({ start, end, label: text }))];
}

const createTimelineLayer = (viewer, layers) => ({
  draw(context, box) {
    for (const span of layers.flatMap((spans) => findOverlapping(spans, viewer.start, viewer.end))) {
      const style = { colour: span.colour, framed: span.framed, text: span.text ?? listAbbreviations(span.label) };
      drawSpan(context, box, [viewer.getX(span.start), viewer.getX(span.end)], style);
    }
  },
  drawOverview: (context, box, getX) =>
    drawStrip(context, box.y + box.height - 5, getX, layers[0], (span) => span.colour),
});
