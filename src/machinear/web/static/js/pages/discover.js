// Labelling by cluster: listening to each group of sounds, naming it, and saving the names as labels.

import { buildUrl, followJob, getJson, sendJson } from "../api.js";
import { createClipPlayer, buildExcerptUrl } from "../clip.js";
import { buildLink, h, prepareCanvas, setChildren } from "../dom.js";
import { formatClock, formatCount, formatDuration, getBasename, normalizeName } from "../format.js";
import { Tiles } from "../listen/tiles.js";
import { loadValue, storeValue } from "../storage.js";
import {
  createChannelField,
  createJobPanel,
  listDirectoryChoices,
  listRecordingChoices,
  openJob,
  renderCallout,
  renderCard,
  renderEmptyState,
  renderField,
  renderHeading,
  renderJobHistory,
  renderNoRecordings,
  renderPill,
  renderSelect,
  renderSubmitButton,
} from "../widgets.js";

const EXAMPLES_PER_GROUP = 3; // As many players as fit on a card.
const THUMBNAIL_MARGIN = 0.12; // Context on each side of a sound, as a fraction of its length.
const DRAFT_KEY = "group names";

export default async function showDiscoverPage(page, { job: jobId }, { signal }) {
  const [recordings, jobs] = await Promise.all([getJson("recordings"), getJson("jobs")]);
  const heading = renderHeading("Discover", {
    below: "No labels yet? Let machinear find the sounds and group those that are alike.",
  });
  if (!recordings.length)
    return setChildren(page, heading, renderNoRecordings("groups", "There is nothing to group yet"));
  const current = jobs.find((job) => (jobId ? job.id === jobId : job.kind === "discover"));
  const choices = [...listDirectoryChoices(recordings), ...listRecordingChoices(recordings)];
  const source = renderSelect(choices, { value: choices.find(([value]) => value === current?.request.data[0])?.[0] });
  const clusterCount = h("input", {
    type: "number",
    min: 1,
    max: 500,
    placeholder: "Automatic",
    value: current?.request.clusters,
  });
  const channel = createChannelField(current?.request.channel);
  const jobPanel = createJobPanel();
  const body = h("div");
  const onsubmit = (event) => {
    event.preventDefault();
    const request = { data: [source.value], clusters: Number(clusterCount.value) || null, channel: channel.getValue() };
    openJob("discover", request).catch(jobPanel.showError);
  };
  const form = h(
    "form.row.wide",
    { onsubmit },
    renderField("Recordings", source),
    renderField("Number of groups", clusterCount),
    channel.element,
    renderSubmitButton("Find groups"),
  );
  const describeRun = ({ data, clusters }) =>
    `${data[0] || "Everything"} · ${clusters ? formatCount(clusters, "group") : "automatic"}`;
  const history = renderJobHistory(
    "Other runs",
    jobs.filter((job) => job !== current),
    "discover",
    describeRun,
  );
  setChildren(page, heading, renderCard(null, form, jobPanel.element), body, history);
  if (!jobId && !current) {
    const text =
      "Each group is one kind of sound. Listen to a few examples and type a name, and every sound in the group gets that label.";
    return setChildren(body, renderEmptyState("groups", "Label a whole shift by naming a few groups", text));
  }
  return followJob(jobId ?? current.id, signal, (job) => {
    jobPanel.show(job);
    if (job.state === "done") setChildren(body, renderGroups(job, signal));
  });
}

function renderGroups({ id, result }, signal) {
  const suggestions = h("datalist", { id: "group-names" });
  const outcome = h(".notes");
  const progress = h("span.muted");
  const saveButton = h("button.primary", { onclick: () => saveNames(false) }, "Save as labels");
  const draft = loadValue(DRAFT_KEY);
  const initialNames = draft?.id === id ? draft.names : (result.names ?? {});
  const tileSources = new Map();

  function renderExample(row) {
    const href = buildLink("listen", { path: row.path, at: row.start, channel: row.channel });
    const caption = h("a", { href }, `${getBasename(row.path)} at ${formatClock(row.start, 1)}`);
    return createClipPlayer(buildExcerptUrl(row), signal, { caption, height: 26 });
  }

  function createGroupCard({ cluster, count, duration_s: durationS, typical }) {
    const isBackground = initialNames[cluster] === "";
    const name = h("input", {
      placeholder: "Name this sound",
      "aria-label": `Name of ${cluster}`,
      list: "group-names",
      maxlength: 200,
      value: initialNames[cluster],
      disabled: isBackground,
    });
    const background = h("input", {
      type: "checkbox",
      checked: isBackground,
      onchange: () => (name.disabled = background.checked),
    });
    const element = h(
      "section.card.sound-group",
      h("h2", cluster, h("small", `${formatCount(count, "sound")} of ${formatDuration(durationS)}`)),
      renderThumbnail(typical[0], tileSources, signal),
      typical.slice(0, EXAMPLES_PER_GROUP).map(renderExample),
      h(".row", name, h("label.check", background, "Background")),
    );
    return { element, getEntry: () => [cluster, background.checked ? "" : normalizeName(name.value) || null] };
  }

  const cards = result.groups.map(createGroupCard);
  const getNames = () => Object.fromEntries(cards.map((card) => card.getEntry()).filter(([, name]) => name !== null));

  function updateProgress() {
    const labels = Object.values(getNames());
    saveButton.disabled = !result.names && !labels.some(Boolean);
    progress.textContent = `${labels.length} of ${formatCount(cards.length, "group")} named. Groups may share a name; unnamed ones wait for review.`;
    setChildren(
      suggestions,
      [...new Set(labels)].map((value) => h("option", { value })),
    );
  }

  function handleInput() {
    storeValue(DRAFT_KEY, { id, names: getNames() });
    updateProgress();
  }

  async function saveNames(overwrite) {
    result.names = getNames();
    const { added, removed, skipped, recordings, notes } = await sendJson("POST", buildUrl("jobs", id, "labels"), {
      names: result.names,
      overwrite,
    });
    const reviewLink =
      recordings[0] &&
      h(
        "a",
        { href: buildLink("listen", { path: recordings[0], channel: result.groups[0].typical[0].channel }) },
        "Check them and train",
      );
    let summary = "No label was changed. ";
    if (removed) summary = `Corrected ${formatCount(Math.max(added, removed), "label")}. `;
    else if (added)
      summary = `Added ${formatCount(added, "label")} to ${formatCount(recordings.length, "recording")}. `;
    const overwriteButton = h("button.text", { onclick: () => saveNames(true) }, "Replace those too");
    setChildren(
      outcome,
      renderCallout([summary, reviewLink], (added || removed) && !skipped ? "good" : "info"),
      skipped > 0 &&
        renderCallout([
          `${formatCount(skipped, "sound")} kept another label that was not made here. `,
          overwriteButton,
        ]),
      notes.map((note) => renderCallout(note)),
    );
  }

  updateProgress();
  const { count: outlierCount, oddest: outliers } = result.outliers;
  const outlierCard =
    outlierCount > 0 &&
    h(
      "section.card.sound-group",
      h("h2", "Like nothing else", renderPill(formatCount(outlierCount, "sound"), "warn")),
      outliers.map(renderExample),
    );
  return [
    h("h2.section", result.summary),
    h(
      ".grid",
      { oninput: handleInput },
      cards.map((card) => card.element),
      outlierCard,
    ),
    h(".save-bar", outcome, h(".row", progress, saveButton)),
    suggestions,
  ];
}

/** Returns a small spectrogram of one sound. `tileSources` shares the tiles of each recording between thumbnails. */
function renderThumbnail({ path, id, channel, start, end }, tileSources, signal) {
  const canvas = h("canvas.picture", { role: "img", "aria-label": "Spectrogram of the most typical sound" });
  if (!tileSources.has(id)) {
    const listeners = [];
    const notifyListeners = () => listeners.forEach((listener) => listener());
    const loading = getJson("recordings", path, { id }).then((info) =>
      new Tiles(info, signal, notifyListeners, channel).loadOverview(200),
    );
    tileSources.set(id, { listeners, loading });
  }
  const { listeners, loading } = tileSources.get(id);
  const attachTiles = (tiles) => {
    const marginS = THUMBNAIL_MARGIN * (end - start);
    const view = { start: Math.max(0, start - marginS), end: Math.min(tiles.info.duration_s, end + marginS) };
    const level = tiles.selectLevel((view.end - view.start) / 150);
    let isComplete = false;
    const drawThumbnail = () => {
      const box = { x: 0, y: 0, width: canvas.clientWidth, height: canvas.clientHeight };
      isComplete ||= box.width > 0 && tiles.draw(prepareCanvas(canvas), box, view, level);
    };
    listeners.push(drawThumbnail);
    drawThumbnail();
  };
  loading.then(attachTiles, (error) => canvas.replaceWith(renderCallout(error.message)));
  return canvas;
}
