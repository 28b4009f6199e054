// The three panels below the spectrogram: label, train and review.

import { buildUrl, followJob, getJson, isUnfinished, sendJson } from "../api.js";
import { buildLink, createIcon, createRenderer, h, setChildren, showToast } from "../dom.js";
import { formatClock, formatCount, formatDuration, formatPercent, getDirname, parseClock } from "../format.js";
import {
  createJobPanel,
  promptForName,
  renderCallout,
  renderField,
  renderFigures,
  renderMeter,
  renderSwatch,
} from "../widgets.js";

const VISIBLE_PROPOSALS = 4; // As many as fit beside the other panels.
const CONFIDENT_SCORE = 0.9; // Proposals from this score up can be accepted in bulk.
const MAX_OTHER_RECORDINGS = 20; // Bounds the time that proposing adds to a training.
const NUMBER_KEY_COUNT = 9;

const renderPanel = (number, title, aside, ...content) =>
  h("section.card.step", { "aria-label": title }, h("h2", h("span.number", number), title, aside), content);
const renderAction = (text, key, onclick, tone = "") =>
  h("button.small", { class: tone, onclick }, text, key && h("kbd", key));

export const promptForLabel = (editor) =>
  promptForName(editor.selected ? "Name this event" : "Name the next events", "", "Use this name", (name) =>
    editor.applyName(name),
  );

export function createLabelPanel(editor) {
  const { annotations } = editor;
  const total = h("small");
  const chips = h(".chips");
  const actions = h("div");
  const edgeFields = createEdgeFields(editor);
  const promptForRename = (name) =>
    promptForName(
      `Rename every “${name}” here`,
      name,
      "Use this name",
      (newName) => newName !== name && editor.renameAll(name, newName),
    );
  const renderChip = ({ name, count, isActive }, index) => {
    const attributes = {
      "aria-pressed": String(isActive),
      title: "Use this name. Right-click to rename all of its events.",
      onclick: () => editor.applyName(name),
      oncontextmenu: (event) => {
        event.preventDefault();
        promptForRename(name);
      },
    };
    const key = index < NUMBER_KEY_COUNT && h("kbd", index + 1);
    return h("button.chip", attributes, renderSwatch(editor.getColour(name)), h("span", name), h("small", count), key);
  };
  const showChips = createRenderer(chips, (entries) => [
    entries.map(renderChip),
    h("button.chip", { onclick: () => promptForLabel(editor) }, createIcon("plus"), "New name", h("kbd", "L")),
  ]);
  const showActions = createRenderer(actions, ({ hasSelection, isProposal, isRejection, name, hasEvents }) => {
    const playButton = renderAction("Play", "P", () => editor.playSelected());
    if (isRejection) {
      const undoButton = renderAction("Take back the rejection", "R", () => editor.removeRejection());
      return [
        h("p.muted", "Rejected: nothing happens here. Choose a name if something does."),
        h(".row", playButton, undoButton),
      ];
    }
    if (hasSelection) {
      const renameButton = renderAction("Rename all", null, () => promptForRename(editor.selected.label));
      return h(".row", playButton, renameButton, !isProposal && renderAction("Delete", "X", () => editor.remove()));
    }
    const advice = hasEvents ? "Click an event to change it." : "Mark every event in one part; ten is enough to start.";
    return h("p.muted", "Drag across the spectrogram to mark a new ", h("b", name), `. ${advice}`);
  });
  const updatePanel = () => {
    const eventsByLabel = Map.groupBy(annotations.events, (event) => event.label);
    const activeName = editor.selected?.label ?? editor.name;
    total.textContent = formatCount(annotations.events.length, "event");
    showChips(
      annotations.names.map((name) => ({
        name,
        count: eventsByLabel.get(name)?.length ?? 0,
        isActive: name === activeName,
      })),
    );
    edgeFields.update();
    showActions({
      hasSelection: Boolean(editor.selected),
      isProposal: editor.isProposalSelected,
      isRejection: editor.isRejectionSelected,
      name: editor.name,
      hasEvents: annotations.events.length > 0,
    });
  };
  editor.addEventListener("change", updatePanel);
  updatePanel();
  return renderPanel(1, "Label", total, chips, edgeFields.element, actions);
}

/** The selected span's start and end. The inputs are never replaced, so they keep the focus across edits. */
function createEdgeFields(editor) {
  const inputs = { start: h("input", { inputmode: "decimal" }), end: h("input", { inputmode: "decimal" }) };
  const element = h(".row.selection", renderField("Start", inputs.start), renderField("End", inputs.end));
  let shownSpan;
  const update = () => {
    element.hidden = !editor.selected || editor.isRejectionSelected;
    for (const [edge, input] of Object.entries(inputs)) {
      if (editor.selected && editor.selected[edge] !== shownSpan?.[edge])
        input.value = formatClock(editor.selected[edge], 3);
    }
    shownSpan = editor.selected;
  };
  const commitInputs = (nextFocus) => {
    const edited = Object.entries(inputs).filter(
      ([edge, input]) => shownSpan && input.value !== formatClock(shownSpan[edge], 3),
    );
    if (!edited.length) return;
    const changes = Object.fromEntries(edited.map(([edge, input]) => [edge, parseClock(input.value)]));
    const { start, end } = { ...shownSpan, ...changes };
    // While an event is moved far by typing, one edge passes the other until that is typed too.
    if (start >= end && element.contains(nextFocus)) return;
    if (Number.isNaN(start + end)) {
      showToast("Give a time such as 90.5 or 1:30.5.", "warn");
    } else {
      const event = editor.updateSelected(changes);
      if (event && end - start - (event.end - event.start) > 1e-3) showToast("It stops where there is no more room.");
    }
    for (const [edge, input] of edited) input.value = formatClock(shownSpan[edge], 3);
  };
  element.addEventListener("focusout", (event) => commitInputs(event.relatedTarget));
  element.addEventListener("keydown", (event) => event.key === "Enter" && commitInputs(null));
  return { element, update };
}

/** Returns the panel's `element`, and `startTraining`. A model learns from the labelled recordings in this directory. */
export function createTrainPanel(editor, workspaceName, signal) {
  const { annotations, viewer } = editor;
  const directory = getDirname(annotations.path);
  const nameKey = `model ${directory}`;
  const defaultName = `${directory.replaceAll("/", "-") || workspaceName}-events`.replace(/^\.+/, "");
  const name = h("input", {
    "aria-label": "Model name",
    list: "segmenters",
    maxlength: 100,
    value: sessionStorage.getItem(nameKey) ?? defaultName,
    oninput: updatePanel,
  });
  const suggestions = h("datalist", { id: "segmenters" });
  const jobPanel = createJobPanel();
  const outcome = h(".outcome");
  const hint = h("p.muted");
  const trainButton = h("button.primary", { onclick: startTraining });
  const proposeButton = h(
    "button.text",
    { title: "Find events with this model as it is", onclick: startProposing },
    "only propose with it",
  );
  let models = [];
  let followController = new AbortController();
  const getName = () => name.value.trim();
  const findModel = () => models.find((model) => model.name === getName());
  const isSegmenter = (model) => model.card?.kind === "segmenter";

  function updatePanel() {
    const model = findModel();
    trainButton.disabled = Boolean(model && !isSegmenter(model));
    setChildren(trainButton, model ? "Train again" : "Train", h("kbd", "T"));
    if (trainButton.disabled) hint.textContent = "Another kind of model has this name. Choose a new one.";
    else if (model) setChildren(hint, "Training replaces this model, which goes into the bin. Or ", proposeButton, ".");
    else hint.textContent = "Learns from the labels in this folder, then proposes events in the rest of the sound.";
    const figures = (!trainButton.disabled && model?.evaluation?.figures.slice(0, 3)) || [];
    const evaluationLink = h("a", { href: buildLink("model", { name: getName() }) }, "See the whole evaluation");
    setChildren(
      outcome,
      figures.length > 0 && [renderFigures(figures), h("p.muted", "On events that it has not heard. ", evaluationLink)],
    );
  }

  async function loadModels() {
    models = await getJson("models");
    setChildren(
      suggestions,
      models.filter(isSegmenter).map((model) => h("option", { value: model.name })),
    );
    updatePanel();
  }

  function showJob({ id }) {
    followController.abort();
    followController = new AbortController();
    const followSignal = AbortSignal.any([signal, followController.signal]);
    let shownRevision;
    return followJob(id, followSignal, async (job) => {
      if (job.result.revision !== shownRevision) await annotations.refresh();
      shownRevision = job.result.revision;
      if (!isUnfinished(job)) await loadModels();
      if (!followSignal.aborted) jobPanel.show(job);
    });
  }

  async function startJob(kind, buildRequest) {
    try {
      sessionStorage.setItem(nameKey, getName());
      followController.abort(); // The end of an earlier job must not hide the start of this one.
      jobPanel.showStarting();
      await annotations.requireSaved();
      const request = { channel: viewer.selectedChannel, ...(await buildRequest()) };
      await showJob(await sendJson("POST", buildUrl("jobs", kind), request));
    } catch (error) {
      jobPanel.showError(error);
    }
  }

  function startProposing() {
    return startJob("propose", () => ({ model: getName(), path: annotations.path, id: annotations.id }));
  }

  function startTraining() {
    if (trainButton.disabled) return null;
    return startJob("train", async () => {
      const [recordings, jobs] = await Promise.all([getJson("recordings"), getJson("jobs")]);
      const data = recordings.map(({ path }) => path).filter((path) => getDirname(path) === directory);
      const others = data.filter((path) => path !== annotations.path).slice(0, MAX_OTHER_RECORDINGS);
      // A training from this page may have saved its model since `models` was loaded, or may be about to.
      const wasTrainedHere = jobs.some((job) => isJobForRecording(job) && job.request.name === getName());
      await loadModels();
      const replace = findModel() ? isSegmenter(findModel()) : wasTrainedHere;
      return { kind: "segmenter", name: getName(), data, propose: [annotations.path, ...others], replace };
    });
  }

  const isJobForRecording = ({ request }) => request.propose?.includes(annotations.path);
  updatePanel();
  loadModels();
  getJson("jobs").then((jobs) => {
    const job = jobs.find(isJobForRecording);
    if (job && isUnfinished(job)) showJob(job);
  });
  const element = renderPanel(
    2,
    "Train",
    null,
    h(".row", name, trainButton),
    suggestions,
    hint,
    jobPanel.element,
    outcome,
  );
  return { element, startTraining };
}

export function createReviewPanel(editor) {
  const { annotations } = editor;
  const total = h("small");
  const body = h("div");
  const rejections = h(".outcome");
  const listConfident = () => annotations.unreviewed.filter((proposal) => proposal.score >= CONFIDENT_SCORE);
  // A refresh may have replaced the proposal with an equal object since it was rendered.
  const focusProposal = ({ start }) =>
    editor.focusSpan(annotations.unreviewed.find((proposal) => proposal.start === start));
  const renderProposal = (proposal) =>
    h(
      "button.proposal",
      { "aria-current": String(proposal === editor.selected), onclick: () => focusProposal(proposal) },
      renderSwatch(editor.getColour(proposal.label)),
      h("b", proposal.label),
      h("span", `${formatClock(proposal.start, 1)} · ${formatDuration(proposal.end - proposal.start)}`),
      renderMeter(proposal.score),
      h("span.score", formatPercent(proposal.score)),
    );
  const showBody = createRenderer(body, ({ proposals, confidentCount, hasProposals }) => {
    if (!hasProposals)
      return h(
        "p.muted",
        "After training, the model's proposals appear here, the least certain first. Answering those teaches it most.",
      );
    if (!proposals.length)
      return renderCallout("Every proposal has an answer. Train again to learn from them.", "good");
    const selectNext = () => editor.selectNextProposal();
    const reviewActions = editor.isProposalSelected
      ? [
          renderAction("Accept", "A", () => editor.accept(), "good"),
          renderAction("Reject", "X", () => editor.remove(), "bad"),
          renderAction("Skip", "N", selectNext),
        ]
      : renderAction("Review the least certain", "N", selectNext, "primary");
    const acceptAllButton = h(
      "button.small.plain",
      { title: `All from ${formatPercent(CONFIDENT_SCORE)} up`, onclick: () => editor.acceptAll(listConfident()) },
      `Accept ${confidentCount.toLocaleString("en")} sure`,
    );
    return [
      h(".queue", proposals.map(renderProposal)),
      h(".row", reviewActions, confidentCount > 0 && acceptAllButton),
    ];
  });
  const showRejections = createRenderer(rejections, (count) => {
    const reviewButton = h("button.text", { onclick: () => editor.selectNextRejection() }, "Go through them");
    return count > 0 && h("p.muted", `${count.toLocaleString("en")} rejected. `, reviewButton);
  });
  const updatePanel = () => {
    const { queue, selected } = editor;
    const firstIndex = Math.max(0, queue.indexOf(selected) - VISIBLE_PROPOSALS + 2);
    total.textContent = queue.length ? formatCount(queue.length, "proposal") : "";
    showRejections(editor.rejections.length);
    showBody({
      proposals: queue.slice(firstIndex, firstIndex + VISIBLE_PROPOSALS),
      confidentCount: listConfident().length,
      hasProposals: annotations.proposals.length > 0,
      // These affect the rendering through `editor`.
      selected,
      names: annotations.names,
    });
  };
  editor.addEventListener("change", updatePanel);
  updatePanel();
  return renderPanel(3, "Review", total, body, rejections);
}
