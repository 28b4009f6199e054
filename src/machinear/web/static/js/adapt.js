// "This is normal": previewing a detector that is adapted to more recordings, and saving it.

import { buildUrl, followJob, getJson, sendJson } from "./api.js";
import { h, openDialog, setChildren, showToast } from "./dom.js";
import { capitalize, formatDuration } from "./format.js";
import { createCheckboxList, createJobPanel, renderCallout, renderTable } from "./widgets.js";

const MAX_CANDIDATES = 500; // Keeps the dialog responsive.

/**
 * Opens the dialog for the detector `model`. `candidates` are {value, text, checked}, with a recording's path as the
 * value. The preview starts at once if those that are checked are long enough. `onSaved` is called after saving.
 */
export async function openAdaptationDialog({ model, channel }, candidates, onSaved, signal) {
  const requirement = await getJson("adaptation", model);
  const list = createCheckboxList("Recordings that are normal", candidates.slice(0, MAX_CANDIDATES));
  const hint = h(".notes");
  const outcome = h(".menu");
  const jobPanel = createJobPanel();
  const previewButton = h("button", { onclick: startPreview }, "Preview the effect");
  const durationCache = new Map();
  let previewController = new AbortController();
  const dialog = openDialog(
    `Teach ${model} what is normal`,
    h(".menu", list.element, hint, previewButton, jobPanel.element, outcome),
  );
  dialog.addEventListener("close", () => previewController.abort());
  list.element.addEventListener("change", validateSelection);

  async function countPieces(path) {
    if (!durationCache.has(path))
      durationCache.set(
        path,
        getJson("recordings", path).then(
          (info) => info.duration_s,
          () => 0,
        ),
      );
    return Math.floor((await durationCache.get(path)) / requirement.piece_s + 1e-6);
  }

  /** Discards any preview, and returns whether the selection is long enough for another. */
  async function validateSelection() {
    previewController.abort();
    previewController = new AbortController();
    const { signal: selectionSignal } = previewController;
    previewButton.disabled = true;
    jobPanel.reset();
    setChildren(outcome);
    const counts = await Promise.all(list.getValues().map(countPieces));
    if (selectionSignal.aborted) return false;
    const missingCount = requirement.min_pieces - counts.reduce((sum, count) => sum + count, 0);
    const advice = `Tick at least ${formatDuration(missingCount * requirement.piece_s)} more of normal sound. Half a minute in all is best.`;
    setChildren(hint, missingCount > 0 && renderCallout(advice, "info"));
    previewButton.disabled = missingCount > 0;
    return missingCount <= 0;
  }

  async function saveModel(jobId) {
    await sendJson("POST", buildUrl("jobs", jobId, "model"));
    showToast(`${model} has learnt it. The previous model is in the bin.`);
    await onSaved();
  }

  function showPreview(job) {
    jobPanel.show(job);
    if (job.state !== "done") return;
    const [header, lines] = job.result.table;
    setChildren(
      outcome,
      renderTable(
        header.map(capitalize),
        lines.map(([sound, ...cells]) => [capitalize(sound), ...cells]),
      ),
      h("p.muted", "Normal sound should be flagged seldom, and faults as often as before. Nothing is changed yet."),
      h("button.primary", { onclick: () => saveModel(job.id).catch(jobPanel.showError) }, "Keep the taught model"),
    );
  }

  async function startPreview() {
    const previewSignal = AbortSignal.any([signal, previewController.signal]);
    previewButton.disabled = true;
    jobPanel.showStarting();
    try {
      const job = await sendJson("POST", buildUrl("jobs", "adapt"), { model, channel, data: list.getValues() });
      await followJob(job.id, previewSignal, showPreview);
    } catch (error) {
      jobPanel.showError(error);
    }
  }

  if (await validateSelection()) await startPreview();
}
