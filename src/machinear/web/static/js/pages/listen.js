// One recording: listening, labelling, training and reviewing.

import { buildUrl, getJson } from "../api.js";
import { GOOD } from "../colours.js";
import { buildLink, createIcon, createRenderer, h, setChildren, showToast } from "../dom.js";
import { createFileMenu, SIDE_FILE_SUFFIXES, uploadLabelFile } from "../files.js";
import { formatCount, formatDuration, formatHertz, getBasename, getDirname } from "../format.js";
import { openAnnotations } from "../listen/annotations.js";
import { bindKeys, createDeck, listViewerKeys, openKeyHelp, renderKeyHint, renderTool } from "../listen/deck.js";
import { Editor } from "../listen/editor.js";
import { createLabelPanel, createReviewPanel, createTrainPanel, promptForLabel } from "../listen/panels.js";
import { Viewer } from "../listen/viewer.js";
import { createFileChooser, renderCallout, renderDirectoryCrumbs, renderHeading, renderPill } from "../widgets.js";

const NUDGE_PIXELS = 2; // The smallest shift that is clearly visible.

export default async function showListenPage(page, { path, at, channel }, { signal, workspace }) {
  const [info, directoryNames] = await Promise.all([getJson("recordings", path), getJson("label-names", path)]);
  const annotations = openAnnotations(info);
  annotations.addNames(directoryNames);
  const loadError = await annotations.refresh().then(
    () => annotations.removeUnusedNames(directoryNames),
    (error) => error,
  );
  const viewer = new Viewer(info, signal, Math.min(Number(channel), info.channels) || info.channel);
  if (Number(at) > 0) {
    viewer.centreOn(Number(at));
    viewer.player.seek(Math.min(Number(at), info.duration_s));
  }
  const saveStatus = h("span.saved");
  const notes = h(".notes");
  const openAnalysis = () => location.assign(buildLink("analyze", { path, channel: viewer.selectedChannel ?? "" }));
  const heading = renderHeading(getBasename(path), {
    above: renderDirectoryCrumbs(getDirname(path)),
    below: [formatDuration(info.duration_s), formatHertz(info.rate_hz), formatCount(info.channels, "channel")].join(
      " · ",
    ),
    actions: [
      saveStatus,
      h("button", { onclick: openAnalysis }, createIcon("spectrum"), "Analyze"),
      createMenu(annotations),
    ],
  });
  heading.classList.add("compact");
  if (loadError) {
    bindKeys(listViewerKeys(viewer), signal);
    return setChildren(
      page,
      heading,
      renderCallout(`You can listen, but not label. ${loadError.message}`, "bad"),
      createDeck(viewer),
    );
  }

  const editor = new Editor(viewer, annotations);
  const trainPanel = createTrainPanel(editor, workspace.name, signal);
  const keys = [...listViewerKeys(viewer), ...listEditorKeys(editor, trainPanel.startTraining)];
  const undoButton = renderTool("undo", "Undo", "Ctrl+Z", () => editor.revealEdit(annotations.undo()));
  const redoButton = renderTool("redo", "Redo", "Ctrl+Shift+Z", () => editor.revealEdit(annotations.redo()));
  const showSaveStatus = createRenderer(saveStatus, ([state, file]) => {
    if (state !== "saved")
      return state === "failed" ? renderPill("Not saved; trying again", "bad") : renderPill("Saving…");
    return file
      ? renderPill([createIcon("check"), `Saved in ${getBasename(file)}`], "good")
      : renderPill("No labels yet");
  });
  const showNotes = createRenderer(notes, (messages) => messages.map((message) => renderCallout(message)));
  const updatePage = () => {
    undoButton.disabled = !annotations.canUndo;
    redoButton.disabled = !annotations.canRedo;
    showSaveStatus([annotations.state, annotations.file]);
    showNotes([...info.notes, ...annotations.notes]);
    if (annotations.path !== path && annotations.state === "saved") {
      showToast(`${path} is now named ${annotations.path}.`);
      location.replace(
        buildLink("listen", { path: annotations.path, at: viewer.player.position, channel: viewer.tiles.channel }),
      );
    }
  };
  annotations.addEventListener("change", updatePage, { signal });
  addEventListener("focus", () => annotations.refresh().catch(() => {}), { signal });
  updatePage();
  bindKeys(keys, signal);
  const legend = [
    renderKeyHint(["Space"], "play"),
    renderKeyHint(["1–9"], "name"),
    renderKeyHint(["M"], "mark"),
    renderKeyHint(["[", "]"], "step"),
    h("button.key-hint", { onclick: () => openKeyHelp(keys) }, h("kbd", "?"), "all keys"),
    h(
      "span.sample",
      { title: "Unlabelled sound above this line is learnt as background" },
      h("i", { style: { background: GOOD } }),
      "used for training",
    ),
  ];
  const panels = h(".steps", createLabelPanel(editor), trainPanel.element, createReviewPanel(editor));
  return setChildren(
    page,
    heading,
    notes,
    createDeck(viewer, { tools: [undoButton, redoButton, h("i.divider")], legend }),
    panels,
  );
}

function createMenu(annotations) {
  const { path, id } = annotations;
  const uploadLabels = async ([file]) => {
    await annotations.requireSaved();
    const { events } = await uploadLabelFile(file, annotations);
    showToast(
      `Read ${formatCount(events.length, "label")} from ${file.name}.${annotations.file ? " The old ones are in the bin." : ""}`,
    );
    if (annotations.checked) await annotations.refresh();
    else location.reload(); // The previous label file was unreadable, so the page has no editor yet.
  };
  const [uploadButton, fileInput] = createFileChooser("Upload labels", uploadLabels, {
    multiple: false,
    selector: "button",
    accept: SIDE_FILE_SUFFIXES.join(","),
  });
  const downloadLink = h(
    "a.button",
    { href: buildUrl("label-files", path, { id }), download: "" },
    createIcon("download"),
    "Download labels",
  );
  const menu = createFileMenu("recordings", path, {
    id,
    beforeChange: () => annotations.requireSaved(),
    onChange: (newPath) =>
      location.replace(
        newPath ? buildLink("listen", { path: newPath }) : buildLink("recordings", { folder: getDirname(path) }),
      ),
    listExtraItems: () => [annotations.file && downloadLink, uploadButton],
  });
  return [menu, fileInput];
}

function listEditorKeys(editor, startTraining) {
  const { annotations } = editor;
  const applyNumberedName = (key) => annotations.names[key - 1] && editor.applyName(annotations.names[key - 1]);
  const undoOrRedo = (key, event) =>
    editor.revealEdit(key === "ctrl+y" || event.shiftKey ? annotations.redo() : annotations.undo());
  const bindings = [
    [["m"], ["M"], "Start or end an event at the cursor, also while playing", () => editor.markEdge(), true],
    [[..."123456789"], ["1–9"], "Name the selected event, and the next ones", applyNumberedName, true],
    [["l"], ["L"], "Add a new name", () => promptForLabel(editor)],
    [["[", "]"], ["[", "]"], "Previous, next event", (key) => editor.selectAdjacent(key === "]" ? 1 : -1)],
    [
      [",", "."],
      [",", "."],
      "Nudge the event earlier, later",
      (key) => editor.nudge(key === "." ? NUDGE_PIXELS : -NUDGE_PIXELS),
    ],
    [["p"], ["P"], "Play the selected event", () => editor.playSelected()],
    [["t"], ["T"], "Train", startTraining, true],
    [["n"], ["N"], "Go to the next least certain proposal", () => editor.selectNextProposal()],
    [["a", "enter"], ["A"], "Accept the proposal", () => editor.accept(), true],
    [["x", "delete", "backspace"], ["X"], "Reject the proposal, or delete the event", () => editor.remove(), true],
    [["r"], ["R"], "Take back the selected rejection", () => editor.removeRejection()],
    [["ctrl+z", "ctrl+y"], ["Ctrl", "Z"], "Undo; with Shift, redo", undoOrRedo],
    [["escape"], ["Esc"], "Select nothing", () => editor.cancel()],
  ];
  return bindings.map(([keys, labels, description, run, once]) => ({ keys, labels, description, run, once }));
}
