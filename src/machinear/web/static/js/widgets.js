// Components that several pages share. `render` functions return elements; `create` functions return components with state.

import { buildUrl, isUnfinished, sendJson, uploadRecording } from "./api.js";
import { buildLink, createIcon, createRenderer, h, openDialog, setChildren, showToast } from "./dom.js";
import {
  capitalize,
  formatBytes,
  formatCount,
  formatTimestamp,
  getBasename,
  getDirname,
  joinPath,
  normalizeName,
} from "./format.js";

export const RECORDING_TYPES =
  "audio/*,video/*,.m4a,.amr,.opus,.w64,.rf64,.caf,.wv,.mat,.h5,.hdf5,.npy,.npz,.tdms,.csv,.dat,.lvm";
const MAX_RECORDING_CHOICES = 1000; // A longer menu opens slowly.
const HISTORY_PAGE_SIZE = 5; // Earlier jobs that are shown before "Show all".
const VERDICT_SYMBOLS = { good: "check", bad: "bell", warn: "alert" };
const UNIT_PILLS = { fail: ["Fail", "bad solid"], unknown: ["Cannot tell", "warn"], pass: ["Pass", "good"] };

/** Also sets the document's title. */
export function renderHeading(title, { above, below, actions } = {}) {
  document.title = `${title} · machinear`;
  return h(
    "header.heading",
    h("div", above && h("nav.crumbs", above), h("h1", title), below && h("p", below)),
    h(".actions", actions),
  );
}

export const renderCrumb = (text, href) => [h("a", { href }, text), createIcon("next")];

/** Returns links to the list of recordings, and to each ancestor of `directory` and itself. */
export function renderDirectoryCrumbs(directory) {
  const parts = directory ? directory.split("/") : [];
  const crumbs = parts.map((part, index) =>
    renderCrumb(part, buildLink("recordings", { folder: parts.slice(0, index + 1).join("/") })),
  );
  return [renderCrumb("Recordings", buildLink("recordings")), crumbs];
}

export const renderCard = (title, ...content) => h("section.card", title && h("h2", title), content);
export const renderPill = (text, tone = "") => h("span.pill", { class: tone }, text);
export const renderCallout = (text, tone = "warn") =>
  h("p.callout", { class: tone, role: tone === "bad" ? "alert" : null }, text);
export const renderSwatch = (colour) => h("i.swatch", { style: { background: colour } });
export const renderField = (name, input, hint) => h("label.field", h("span", name), input, hint && h("small", hint));
export const renderMeter = (fraction, colour) =>
  h("span.meter", h("i", { style: { width: `${100 * fraction}%`, background: colour } }));
export const renderSubmitButton = (text, attributes) => h("button.primary", { type: "submit", ...attributes }, text);

/** `pairs` are [name, value]. */
export function renderFigures(pairs) {
  const items = pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value)));
  return h("dl.figures", items);
}

/** `choices` are [value, text]. */
export function renderSelect(choices, attributes = {}) {
  const options = choices.map(([value, text]) => h("option", { value }, text));
  return h("select", attributes, options);
}

export function renderTable(header, lines) {
  const renderRow = (tag, cells) => h("tr", ...cells.map((cell) => h(tag, cell)));
  const rows = lines.map((cells) => renderRow("td", cells));
  return h(".scroll", h("table", h("thead", renderRow("th", header)), h("tbody", rows)));
}

/** `renderName` returns the cell that identifies a unit. */
export function renderUnitTable(units, renderName) {
  const listCells = (unit) => [
    renderPill(...UNIT_PILLS[unit.verdict]),
    renderName(unit),
    unit.verdict === "unknown" ? "–" : unit.score.toFixed(2),
    capitalize(unit.change ?? ""),
  ];
  return h(".units", renderTable(["Verdict", "Unit", "Score", "What changed"], units.map(listCells)));
}

export function renderVerdict(tone, headline, detail, ...actions) {
  const symbol = h("span.symbol", createIcon(VERDICT_SYMBOLS[tone] ?? "pulse"));
  return h("section.verdict", { class: tone }, symbol, h("div", h("h2", headline), h("p", detail)), actions);
}

export function renderEmptyState(symbol, title, text, ...actions) {
  return h("section.empty", h("span.symbol", createIcon(symbol)), h("h2", title), h("p", text), actions);
}

export function renderNoRecordings(symbol, title) {
  const addLink = h("a.button.primary", { href: buildLink("recordings") }, "Add recordings");
  return renderEmptyState(symbol, title, "This needs a recording of a machine at work.", addLink);
}

/** Opens a dialog with a text field. If `onSubmit` throws, the dialog stays open and shows the error. */
export function promptForName(title, value, actionText, onSubmit, { hint, ...attributes } = {}) {
  const input = h("input", { value, required: "", maxlength: 200, autofocus: "", ...attributes });
  const errors = h(".notes");
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      const name = normalizeName(input.value);
      if (name) await onSubmit(name);
      dialog.close();
    } catch (error) {
      setChildren(errors, renderCallout(error.message, "bad"));
    }
  };
  const dialog = openDialog(
    title,
    h("form", { onsubmit }, renderField("Name", input, hint), errors, renderSubmitButton(actionText)),
  );
  input.select();
}

/** `getValue` returns a channel's number, a logger's name for one, or null. */
export function createChannelField(value) {
  const input = h("input", { value, placeholder: "The first with sound", title: "Its number from 1, or its name" });
  return { element: renderField("Channel", input), getValue: () => Number(input.value) || input.value.trim() || null };
}

/** `items` are {value, text, detail, checked}. `getValues` returns the values that are checked. */
export function createCheckboxList(title, items) {
  const checkboxes = items.map(({ value, checked }) => h("input", { type: "checkbox", value, checked }));
  const labels = items.map(({ text, detail }, index) =>
    h("label.check", checkboxes[index], h("span", text), detail && h("small", detail)),
  );
  const getValues = () => checkboxes.filter(({ checked }) => checked).map(({ value }) => value);
  return { element: h("fieldset", h("legend", title), h(".ticks", labels)), getValues };
}

/** Returns [directory, number of recordings in and below it] for each directory; "" is the root. */
export function countByDirectory(recordings) {
  const counts = new Map();
  for (let { path } of recordings) {
    while (path) {
      path = getDirname(path);
      counts.set(path, (counts.get(path) ?? 0) + 1);
    }
  }
  return [...counts].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
}

/** Returns [directory, text, number of recordings] for each directory, less the subdirectories that the app fills. */
export function listDataDirectories(recordings) {
  const generated = [...Map.groupBy(recordings, (recording) => recording.own)].filter(([directory]) => directory);
  const describeDirectory = ([name, totalCount]) => {
    const excluded = generated.filter(([directory]) => directory.startsWith(name && `${name}/`));
    const exclusions = [...new Set(excluded.map(([directory]) => getBasename(directory)))].join(" and ");
    const count = excluded.reduce((sum, [, contents]) => sum - contents.length, totalCount);
    return [name, `${name || "Everything"}${exclusions && ` but ${exclusions}`}`, count];
  };
  return countByDirectory(recordings)
    .map(describeDirectory)
    .filter(([, , count]) => count > 0);
}

export const listDirectoryChoices = (recordings) =>
  listDataDirectories(recordings).map(([value, text, count]) => [
    value,
    `${text} (${formatCount(count, "recording")})`,
  ]);

/** Returns choices for `renderSelect`, newest first. */
export const listRecordingChoices = (recordings) =>
  recordings
    .toSorted((a, b) => b.modified - a.modified)
    .slice(0, MAX_RECORDING_CHOICES)
    .map(({ path }) => [path, path]);

/** Starts a job, and navigates to its page. */
export async function openJob(kind, request) {
  const job = await sendJson("POST", buildUrl("jobs", kind), request);
  location.hash = buildLink(kind, { job: job.id });
}

/** Returns links to those of `jobs` that are of `kind`, or null if there are none. */
export function renderJobHistory(title, jobs, kind, describeRequest) {
  const matches = jobs.filter((job) => job.kind === kind && job.state !== "cancelled");
  if (!matches.length) return null;
  const renderJob = ({ id, state, began, request }) => {
    const statePill = state !== "done" && renderPill(state, state === "failed" ? "bad" : "info");
    return h(
      "a.line",
      { href: buildLink(kind, { job: id }) },
      h("div", describeRequest(request)),
      statePill,
      h("small", formatTimestamp(began)),
    );
  };
  const showAll = () => setChildren(list, matches.map(renderJob));
  const showAllButton =
    matches.length > HISTORY_PAGE_SIZE &&
    h(".line", h("button.text", { onclick: showAll }, `Show all ${matches.length}`));
  const list = h(".card.list", matches.slice(0, HISTORY_PAGE_SIZE).map(renderJob), showAllButton);
  return h("section.history", { "aria-label": title }, h("h2.section", title), list);
}

/** A progress bar with a Cancel button, and then the job's notes or error. Call `show` with each status. */
export function createJobPanel() {
  const stage = h("span");
  const progress = h("progress", { "aria-label": "Progress" });
  const notes = h(".notes");
  let jobId;
  const cancelButton = h("button.small", { onclick: () => sendJson("DELETE", buildUrl("jobs", jobId)) }, "Cancel");
  const running = h(".running", { hidden: true }, h("div", stage, progress), cancelButton);
  const showNotes = createRenderer(notes, ([state, error, messages]) => [
    state === "failed" && renderCallout(error, "bad"),
    state === "cancelled" && renderCallout("Cancelled.", "info"),
    messages.map((message) => renderCallout(message)),
  ]);
  const show = (job) => {
    jobId = job.id;
    running.hidden = !isUnfinished(job);
    cancelButton.disabled = !jobId;
    stage.textContent = job.step ? `${job.stage}: ${job.step.toLowerCase()}` : job.stage;
    if (job.share) progress.value = job.share;
    else progress.removeAttribute("value");
    showNotes([job.state, job.error, job.notes ?? []]);
  };
  return {
    element: h(".job", running, notes),
    show,
    showStarting: () => show({ state: "waiting", stage: "Starting" }),
    showError: (error) => show({ state: "failed", error: error.message }),
    reset: () => show({}),
  };
}

/** Returns a button that opens the file chooser, and its hidden input. */
export function createFileChooser(
  text,
  onFiles,
  { multiple = true, selector = "button.primary", accept = RECORDING_TYPES } = {},
) {
  const input = h("input", { type: "file", hidden: true, accept, multiple: multiple ? "" : null });
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    onFiles(files);
  };
  return [h(selector, { onclick: () => input.click() }, createIcon("upload"), text), input];
}

export function acceptDrops(element, onFiles) {
  element.addEventListener("dragover", () => element.classList.add("dropping"));
  element.addEventListener("dragleave", () => element.classList.remove("dropping"));
  element.addEventListener("drop", (event) => {
    element.classList.remove("dropping");
    if (event.dataTransfer.files.length) onFiles([...event.dataTransfer.files]);
  });
  return element;
}

/** Uploads `files` into `directory`, and returns the new recordings. `status` shows progress, and then any failures. */
export async function uploadRecordings(files, directory, status, maxBytes) {
  const uploaded = [];
  const failures = [];
  for (const [index, file] of files.entries()) {
    const progress = h("progress", { "aria-label": "Upload" });
    const position = files.length > 1 ? ` (${index + 1} of ${files.length})` : "";
    setChildren(status, failures, h(".running", h("div", h("span", `Uploading ${file.name}${position}`), progress)));
    try {
      if (file.size > maxBytes)
        throw new Error(`${file.name} has ${formatBytes(file.size)}; the limit is ${maxBytes / 2 ** 30} GiB.`);
      const info = await uploadRecording(
        file,
        joinPath(directory, file.name),
        (fraction) => (progress.value = fraction),
      );
      uploaded.push({ ...info, uploadedAs: file.name });
      for (const note of info.notes) showToast(note, "warn");
    } catch (error) {
      failures.push(renderCallout(error.message, "bad"));
    }
  }
  setChildren(status, failures);
  return uploaded;
}
