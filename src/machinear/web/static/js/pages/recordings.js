// Browsing, searching and uploading recordings.

import { buildUrl, getJson, sendFile, uploadRecording } from "../api.js";
import { buildLink, createIcon, h, prepareCanvas, setChildren, showToast } from "../dom.js";
import { createFileMenu, getSideFileRank, SIDE_FILE_SUFFIXES } from "../files.js";
import {
  formatBytes,
  formatCount,
  formatDuration,
  formatHertz,
  formatTimestamp,
  getBasename,
  getDirname,
  joinPath,
} from "../format.js";
import { Tiles } from "../listen/tiles.js";
import {
  acceptDrops,
  countByDirectory,
  createFileChooser,
  promptForName,
  RECORDING_TYPES,
  renderCallout,
  renderDirectoryCrumbs,
  renderEmptyState,
  renderHeading,
  renderPill,
  uploadRecordings,
} from "../widgets.js";

const PAGE_SIZE = 60; // Rows that are shown before "Show more".
const ACCEPTED_TYPES = [RECORDING_TYPES, ...SIDE_FILE_SUFFIXES].join(",");

export default async function showRecordingsPage(page, { folder: directory = "" }, { signal, workspace }) {
  let recordings = await getJson("recordings");
  const list = h("div");
  const uploadStatus = h(".notes");
  const search = h("input", {
    type: "search",
    placeholder: "Search by name",
    "aria-label": "Search by name",
    oninput: () => showList(),
  });
  const observer = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      target.dispatchEvent(new Event("visible"));
    }
  });
  signal.addEventListener("abort", () => observer.disconnect());

  async function reloadList() {
    recordings = await getJson("recordings");
    showList();
  }

  async function addFiles(files) {
    const { media = [], text = [] } = Object.groupBy(files, (file) => (getSideFileRank(file) < 0 ? "media" : "text"));
    const uploaded = await uploadRecordings(media, directory, uploadStatus, workspace.max_upload_bytes);
    if (uploaded.length)
      showToast(
        `Added ${uploaded.length > 1 ? formatCount(uploaded.length, "recording") : getBasename(uploaded[0].path)}.`,
      );
    // A side file belongs to the recording that came with it, whatever name that got, or else to an existing one.
    const existing = recordings.filter(
      ({ path }) =>
        getDirname(path) === directory && !media.some(({ name }) => getStem(name) === getStem(getBasename(path))),
    );
    const ownersByName = new Map([
      ...existing.map((entry) => [getBasename(entry.path), entry]),
      ...uploaded.map((entry) => [entry.uploadedAs, entry]),
    ]);
    // Of several label files for one recording, the one with the highest precedence is sent last, and so stays.
    for (const file of text.toSorted(
      (a, b) => getSideFileRank(b) - getSideFileRank(a) || b.name.length - a.name.length,
    )) {
      await addTextFile(file, ownersByName, directory).catch((error) =>
        uploadStatus.append(renderCallout(error.message, "bad")),
      );
    }
    await reloadList();
  }

  function showList(rowCount = PAGE_SIZE) {
    const prefix = directory && `${directory}/`;
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const descendants = recordings.filter(({ path }) => path.startsWith(prefix));
    search.hidden = !descendants.length;
    if (!descendants.length) return setChildren(list, renderWelcome(addFiles, workspace));
    const matches = descendants.filter(({ path }) =>
      terms.length ? terms.every((term) => path.toLowerCase().includes(term)) : getDirname(path) === directory,
    );
    const subdirectories = terms.length
      ? []
      : countByDirectory(descendants).filter(([name]) => name && getDirname(name) === directory);
    const rows = matches.slice(0, rowCount).map((entry) => renderRow(entry, prefix, reloadList, signal));
    for (const row of rows) observer.observe(row);
    return setChildren(
      list,
      subdirectories.length > 0 && h(".folders", subdirectories.map(renderDirectoryTile)),
      rows.length > 0 && h(".card.list", rows),
      matches.length > rowCount &&
        h(
          "button.more",
          { onclick: () => showList(rowCount + 4 * PAGE_SIZE) },
          `Show more of ${matches.length.toLocaleString("en")}`,
        ),
      terms.length > 0 && !matches.length && renderEmptyState("wave", "Nothing has that name", "Try fewer words."),
    );
  }

  showList();
  const heading = renderHeading(getBasename(directory) || "Recordings", {
    above: directory && renderDirectoryCrumbs(getDirname(directory)),
    below: "Open one to listen and label. Drop recordings and their label files anywhere to add them.",
    actions: [
      search,
      h("a.button", { href: buildLink("bin") }, createIcon("bin"), "Bin"),
      h("button", { onclick: () => promptForDirectory(directory) }, createIcon("folder"), "New folder"),
      createFileChooser("Upload", addFiles, { accept: ACCEPTED_TYPES }),
    ],
  });
  setChildren(acceptDrops(page, addFiles), heading, uploadStatus, list);
}

const getStem = (name) => name.replace(/\.[^.]*$/, "");

const renderDirectoryTile = ([name, recordingCount]) =>
  h(
    "a.card.folder",
    { href: buildLink("recordings", { folder: name }) },
    createIcon("folder"),
    h("div", h("b", getBasename(name)), h("small", formatCount(recordingCount, "recording"))),
  );

/** Attaches a text file to the recording whose name it has. If there is none, it may be a logger's file or a table. */
async function addTextFile(file, ownersByName, directory) {
  const isNamedLike = (name) =>
    file.name.startsWith(getStem(name)) && /^(\.|[_ -]labels?\.)/i.test(file.name.slice(getStem(name).length));
  const names = [...ownersByName.keys()].filter(isNamedLike).sort((a, b) => getStem(b).length - getStem(a).length);
  const ownerName = names.find((name) => file.name.startsWith(name)) ?? names[0];
  if (!ownerName) return addUnownedFile(file, joinPath(directory, file.name));
  const { path, id } = ownersByName.get(ownerName);
  const { holds, events } = await sendFile(
    "PUT",
    buildUrl("side-files", path, { id, name: file.name, uploaded_as: ownerName }),
    file,
  );
  const messages = {
    labels: `Gave ${formatCount(events.length, "label")} to ${getBasename(path)}.`,
    proposals: `Gave proposals to ${getBasename(path)}.`,
    other: `${file.name} holds no labels. It is kept beside ${getBasename(path)}.`,
  };
  return showToast(messages[holds]);
}

async function addUnownedFile(file, path) {
  try {
    showToast(`Added ${getBasename((await uploadRecording(file, path, () => {})).path)}.`);
  } catch ({ message }) {
    const failure = new Error(
      `No recording here is named like ${file.name}. If it holds labels, open their recording and upload it there. As a recording: ${message}`,
    );
    if (file.name.endsWith(".proposals.csv")) throw failure;
    const table = await sendFile("POST", buildUrl("tables", path), file).catch(() => Promise.reject(failure));
    showToast([
      `Added the table ${getBasename(table.path)}. You can `,
      h("a", { href: buildLink("train") }, "train from it"),
      ".",
    ]);
  }
}

function promptForDirectory(parent) {
  const openDirectory = (name) => location.assign(buildLink("recordings", { folder: joinPath(parent, name) }));
  promptForName("New folder", "", "Open it", openDirectory, {
    hint: "One folder for each machine, or for each of its states. It is made with its first upload.",
    pattern: "[^.\\/\\\\][^\\/\\\\]*",
    title: "No slashes, and no dot in front",
  });
}

function renderWelcome(onFiles, workspace) {
  const steps = [
    ["Add sound", "A few minutes of the machine at work, from a recorder or a phone."],
    ["Label a little", "Mark ten events, or let Discover group the sounds for you."],
    ["Train and review", "The model proposes the rest. Correct where it is least sure."],
  ];
  const formats = `WAV, FLAC, MP3, a phone's voice memo or video; up to ${workspace.max_upload_bytes / 2 ** 30} GiB each.`;
  const guide = h(
    "ol.guide",
    steps.map(([title, text], index) => h("li", h("span.number", index + 1), h("b", title), h("p", text))),
  );
  return renderEmptyState(
    "wave",
    "Drop your first recording here",
    formats,
    createFileChooser("Choose files", onFiles, { accept: ACCEPTED_TYPES }),
    guide,
  );
}

/** The row loads its details on its "visible" event. */
function renderRow({ path, id, bytes, modified }, prefix, onChange, signal) {
  const thumbnail = h("canvas.thumbnail");
  const details = h("small", formatBytes(bytes));
  const state = h("span.state");
  const name = h("div", h("b", path.slice(prefix.length)), details);
  const link = h(
    "a.recording",
    { href: buildLink("listen", { path }) },
    thumbnail,
    name,
    state,
    h("small.date", formatTimestamp(modified)),
  );
  const loadDetails = async () => {
    try {
      const info = await getJson("recordings", path, { id });
      details.textContent = [formatDuration(info.duration_s), formatHertz(info.rate_hz), formatBytes(bytes)].join(
        " · ",
      );
      const tiles = await new Tiles(info, signal).loadOverview(150);
      const box = { x: 0, y: 0, width: thumbnail.clientWidth, height: thumbnail.clientHeight };
      tiles.draw(prepareCanvas(thumbnail), box, { start: 0, end: info.duration_s });
      const { events, unanswered } = await getJson("labels", path, { id });
      setChildren(
        state,
        unanswered > 0 && renderPill(`${unanswered.toLocaleString("en")} to review`, "info"),
        events.length > 0 && renderPill(formatCount(events.length, "label"), "good"),
      );
    } catch (error) {
      details.textContent = error.message;
      setChildren(state, renderPill("Cannot be read", "bad"));
    }
  };
  return h(".entry", { onvisible: loadDetails }, link, createFileMenu("recordings", path, { id, onChange }));
}
