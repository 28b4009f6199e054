// Speed, levels, spectrum and envelope spectrum of any recording, with harmonic cursors. It needs no model.

import { followJob, getJson } from "../api.js";
import { createHarmonicChart } from "../charts.js";
import { buildLink, h, setChildren } from "../dom.js";
import { capitalize, formatClock, formatHertz, formatValue, parseClock } from "../format.js";
import {
  createChannelField,
  createJobPanel,
  listRecordingChoices,
  openJob,
  renderCard,
  renderField,
  renderFigures,
  renderHeading,
  renderJobHistory,
  renderNoRecordings,
  renderSelect,
  renderSubmitButton,
  renderTable,
  renderVerdict,
} from "../widgets.js";

const UNITS = [["", "Not calibrated"], ...["g", "m/s2", "mm/s", "Pa"].map((unit) => [unit, unit])];
const RANGES_HZ = [200, 500, 1000, 2000, 5000, 10000];
const LISTED_HARMONICS = 10; // As many as the table of orders has.
const MAX_PRESETS = 8; // Fits on two lines of a phone.
const MIN_RMS = 1e-12; // Keeps the level of an empty bin finite.

export default async function showAnalyzePage(page, { job: jobId, path, channel }, { signal }) {
  const [recordings, jobs] = await Promise.all([getJson("recordings"), getJson("jobs")]);
  const heading = renderHeading("Analyze", {
    below: "The speed, spectrum and levels of any recording. No model is needed.",
  });
  if (!recordings.length)
    return setChildren(page, heading, renderNoRecordings("spectrum", "There is nothing to analyse yet"));
  const jobPanel = createJobPanel();
  const formContainer = h("div");
  const body = h("div");
  setChildren(page, heading, renderCard(null, formContainer, jobPanel.element), body);
  if (!jobId) {
    setChildren(formContainer, renderForm(recordings, { path, channel }, jobPanel));
    return setChildren(
      body,
      renderJobHistory("Earlier analyses", jobs, "analyze", (request) => request.path),
    );
  }
  return followJob(jobId, signal, (job) => {
    if (!formContainer.firstChild) setChildren(formContainer, renderForm(recordings, job.request ?? {}, jobPanel));
    jobPanel.show(job);
    if (job.state === "done") setChildren(body, renderAnalysis(job, signal));
  });
}

function renderForm(recordings, initial, jobPanel) {
  const choices = new Map([
    ...(initial.path ? [[initial.path, initial.path]] : []),
    ...listRecordingChoices(recordings),
  ]);
  const recording = renderSelect([...choices]);
  const rpm = h("input", { type: "number", min: 1, step: "any", placeholder: "Unknown", value: initial.rpm });
  const start = h("input", { placeholder: "0:00", value: initial.start ? formatClock(initial.start, 2) : "" });
  const end = h("input", { placeholder: "The end", value: initial.end ? formatClock(initial.end, 2) : "" });
  const unit = renderSelect(UNITS, { value: initial.unit ?? "" });
  const sensitivity = h("input", { placeholder: "such as 100mV/g", value: initial.sensitivity });
  const geometry = h("input", { placeholder: "such as 6205", value: initial.geometry });
  const channel = createChannelField(initial.channel);
  const parseTime = ({ value }) => {
    if (!value.trim()) return null;
    if (Number.isNaN(parseClock(value))) throw new Error("Give a time such as 90.5 or 1:30.5.");
    return parseClock(value);
  };
  const startAnalysis = async () =>
    openJob("analyze", {
      path: recording.value,
      start: parseTime(start) ?? 0,
      end: parseTime(end),
      rpm: Number(rpm.value) || null,
      unit: unit.value || null,
      sensitivity: Number(sensitivity.value) || sensitivity.value.trim() || null,
      geometry: geometry.value.trim() || null,
      channel: channel.getValue(),
    });
  const onsubmit = (event) => {
    event.preventDefault();
    startAnalysis().catch(jobPanel.showError);
  };
  const options = [
    renderField("From", start),
    renderField("To", end),
    channel.element,
    renderField("Unit", unit),
    renderField("Sensitivity", sensitivity),
    renderField("Bearing", geometry),
  ];
  return h(
    "form.menu",
    { onsubmit },
    h(
      ".row.wide",
      renderField("Recording", recording),
      renderField("Expected speed (rpm)", rpm),
      renderSubmitButton("Analyze"),
    ),
    h("details", h("summary", "More options"), h(".row.wide", options)),
  );
}

function renderAnalysis({ request, result }, signal) {
  const headline = result.rpm ? `${formatValue(result.rpm)} rpm` : "The speed is not clear";
  const listenLink = h("a.button", { href: buildLink("listen", { path: request.path, at: result.start }) }, "Listen");
  const envelopeTitle = `Envelope spectrum of ${result.envelope_band_hz.map(formatHertz).join(" to ")}`;
  return [
    renderVerdict(result.rpm ? "info" : "warn", headline, capitalize(result.reason), listenLink),
    renderCard(null, renderFigures(result.levels)),
    renderSpectrumCard("Spectrum", "spectrum", result, signal),
    renderSpectrumCard(envelopeTitle, "envelope", result, signal),
    h(
      ".grid.broad",
      result.tables.map(([header, lines, title]) => renderCard(title, renderTable(header, lines))),
    ),
  ];
}

/** Returns [text, hertz] for the fundamentals that the analysis found in `source`. */
function listPresets(result, source) {
  const presets = [
    ...(result.order_rpm ? [["Shaft", result.order_rpm / 60]] : []),
    ...(source === "envelope" ? result.defects.map(({ fault, hz }) => [capitalize(fault), hz]) : []),
    ...(source === "spectrum" && result.mains_hz ? [["Mains", result.mains_hz]] : []),
    ...result.families
      .filter((family) => family.source === source && Math.abs(family.order - 1) > 0.005)
      .map(({ hz }) => ["Family", hz]),
  ];
  return presets.slice(0, MAX_PRESETS);
}

/** `source` is "spectrum" or "envelope". */
function renderSpectrumCard(title, source, result, signal) {
  const { bin_hz: binHz, rms } = result[source];
  const referenceDb = result.level_db - 20 * Math.log10(result.rms);
  const levelsDb = rms.map((value) => 20 * Math.log10(Math.max(value, MIN_RMS)) + referenceDb);
  const maxHz = binHz * (rms.length - 1);
  const presets = listPresets(result, source);
  const readout = h(".harmonics");
  const input = h("input", { type: "number", min: binHz, max: maxHz, step: "any", placeholder: "Click a peak" });
  const chart = createHarmonicChart(binHz, levelsDb, selectFundamental, signal);

  function showHarmonics() {
    const fundamentalHz = input.checkValidity() ? Number(input.value) : 0;
    chart.setFundamental(fundamentalHz);
    const frequenciesHz = Array.from(
      { length: fundamentalHz ? LISTED_HARMONICS : 0 },
      (_, index) => (index + 1) * fundamentalHz,
    ).filter((hz) => hz <= maxHz);
    const getPeakDb = (hz) =>
      Math.max(...levelsDb.slice(Math.max(0, Math.round(hz / binHz) - 1), Math.round(hz / binHz) + 2));
    const lines = [
      ["Hz", ...frequenciesHz.map((hz) => hz.toFixed(1))],
      ["Highest bin (dB)", ...frequenciesHz.map((hz) => getPeakDb(hz).toFixed(1))],
    ];
    setChildren(
      readout,
      frequenciesHz.length > 0 && renderTable(["Harmonic", ...frequenciesHz.map((_, index) => `${index + 1}×`)], lines),
    );
  }

  function selectFundamental(hz) {
    input.value = +hz.toFixed(3);
    showHarmonics();
  }

  const rangeChoices = [
    ...RANGES_HZ.filter((hz) => hz < maxHz).map((hz) => [hz, formatHertz(hz)]),
    [maxHz, "Everything"],
  ];
  const minRangeHz = presets.length ? (LISTED_HARMONICS + 1) * presets[0][1] : maxHz;
  const [initialRangeHz] = rangeChoices.find(([hz]) => hz >= minRangeHz) ?? [maxHz];
  const range = renderSelect(rangeChoices, {
    value: initialRangeHz,
    onchange: () => chart.setMaxFrequency(Number(range.value)),
  });
  const renderPreset = ([text, hz]) =>
    h("button.small", { onclick: () => selectFundamental(hz) }, `${text} ${hz.toFixed(2)} Hz`);
  input.oninput = showHarmonics;
  chart.setMaxFrequency(initialRangeHz);
  if (presets.length) selectFundamental(presets[0][1]);
  return h(
    "section.card",
    { "aria-label": title },
    h("h2", title, h("small", result.level_unit)),
    h(
      ".row.cursors",
      renderField("Fundamental (Hz)", input),
      renderField("Show up to", range),
      presets.map(renderPreset),
    ),
    chart.element,
    readout,
    h("p.muted", "Click a peak to put cursors on its harmonics. Drag to zoom in, and double-click to zoom out."),
  );
}
