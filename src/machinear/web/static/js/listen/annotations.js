// A recording's annotations while they are edited: undo, saving, and merging with concurrent edits.
// Spans are immutable. An edit has a list of [from, to] steps for each of LISTS, in which null means no span.

import { buildUrl, getJson, sendJson } from "../api.js";
import { showToast } from "../dom.js";
import { formatClock, formatCount, getBasename, getDirname } from "../format.js";
import { listStoredKeys, loadValue, storeValue } from "../storage.js";
import { appendSteps, getKey, overlapsAny, rebaseChanges, reuseObjects, TIME_RESOLUTION_S } from "./changes.js";
import { findOverlapping, getMidpoint, sortByStart } from "./spans.js";

const RETRY_DELAY_MS = 2000; // Short enough that a restarted server gets the edits at once.
const POINT_DURATION_S = 0.1; // The length of a point label in a file that has only points.
const LISTS = ["events", "hidden", "rejected", "proposals"];
const DRAFT_PREFIX = "labels ";
const unsavedSets = new Map();

const mapLists = (createValue) => Object.fromEntries(LISTS.map((list) => [list, createValue(list)]));
const invertEdit = (edit) => mapLists((list) => edit[list].map(([from, to]) => [to, from]));
const getRecordingKey = ({ id, path }) => id ?? path;

addEventListener("beforeunload", (event) => unsavedSets.size > 0 && event.preventDefault());

/** Returns the annotations of `recording`, which is {id, path}. A set with unsaved edits outlives its page. */
export const openAnnotations = (recording) =>
  unsavedSets.get(getRecordingKey(recording)) ?? new AnnotationSet(recording);

/** Saves the edits that were unsaved when a page was closed or reloaded. */
export function saveDrafts() {
  for (const draft of listStoredKeys(DRAFT_PREFIX).map(loadValue)) openAnnotations(draft);
}

/**
 * `events` are disjoint, and `hidden` holds the label file's points and nested labels. `unreviewed` are the
 * `proposals` that no event or rejection covers. `state` is "saved", "saving" or "failed".
 */
class AnnotationSet extends EventTarget {
  #key;
  #base = null;
  #changes = mapLists(() => []);
  #draftKey = DRAFT_PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("");
  #queue = Promise.resolve();
  #retryTimer;
  #undoStack = [];
  #redoStack = [];
  #normalizedNames = new Map();

  constructor({ id, path }) {
    super();
    Object.assign(this, { id, path, ...mapLists(() => []), unreviewed: [], state: "saved" });
    this.#key = getRecordingKey(this);
    this.names = loadValue(this.#namesKey) ?? [];
    const draftKeys = listStoredKeys(DRAFT_PREFIX).filter((key) => getRecordingKey(loadValue(key)) === this.#key);
    if (!draftKeys.length) return;
    this.#changes = mapLists((list) => draftKeys.flatMap((key) => loadValue(key).changes[list] ?? []));
    for (const key of draftKeys) storeValue(key, null);
    this.#scheduleSave();
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRedo() {
    return this.#redoStack.length > 0;
  }

  /** Fetches concurrent changes: new proposals, an edited label file, or a new `path`. */
  refresh() {
    return this.#enqueue(async () => this.#merge(await this.#fetchLatest()));
  }

  /** Resolves when every edit so far is saved, and rejects if one cannot be. */
  async requireSaved() {
    await this.#queue;
    if (this.state !== "saved") throw new Error(`Your labels are not saved yet. ${this.error ?? ""}`);
  }

  /** Applies an edit as one undo step. */
  edit(steps) {
    const edit = mapLists((list) => [...(steps[list] ?? [])]);
    if (edit.events.length && this.hidden.length) this.#promoteUncoveredLabels(edit);
    this.#undoStack.push(edit);
    this.#redoStack = [];
    this.#commit(edit);
  }

  /** Returns the edit that was applied, or null if there is nothing to undo. */
  undo() {
    return this.#revertLast(this.#undoStack, this.#redoStack);
  }

  redo() {
    return this.#revertLast(this.#redoStack, this.#undoStack);
  }

  /** Adds label names. A name's index sets its key and colour throughout the directory; `replaced` passes its own on. */
  addNames(names, replaced) {
    const existing = new Set([...(loadValue(this.#namesKey) ?? []), ...this.names]);
    const added = names.filter((name) => !existing.has(name));
    this.#setNames([...[...existing].flatMap((name) => (name === replaced ? added : [name])), ...added]);
  }

  /** Removes the names that neither this recording nor `directoryNames` has. */
  removeUnusedNames(directoryNames) {
    const used = new Set([...directoryNames, ...this.#listOwnNames()]);
    this.#setNames(this.names.filter((name) => used.has(name)));
  }

  /** Returns `name` as the server stored it, for example without enclosing quotes. */
  resolveName(name) {
    return this.#normalizedNames.get(name) ?? name;
  }

  get #namesKey() {
    return `names ${getDirname(this.path)}`;
  }

  #setNames(names) {
    this.names = [...new Set(names.map((name) => this.resolveName(name)))];
    storeValue(this.#namesKey, this.names);
  }

  #listOwnNames() {
    const spans = [...this.events, ...this.unreviewed.filter((proposal) => proposal.score > 0)];
    return [...new Set(spans.map((span) => span.label))].sort();
  }

  /**
   * Extends `edit` so that the hidden labels that it uncovers become events, as they would on reading the file.
   * The saved file then matches this set exactly, and undo hides them again.
   */
  #promoteUncoveredLabels(edit) {
    const removedKeys = new Set(edit.events.map(([from]) => getKey(from)));
    const retained = this.events.filter((event) => !removedKeys.has(getKey(event)));
    let events = sortByStart([...retained, ...edit.events.map(([, to]) => to).filter(Boolean)]);
    const promote = (original, end) => {
      const { start, label } = original;
      const overlapping = findOverlapping(events, start, end);
      if (overlapping.some((event) => event.start <= start && end <= event.end)) return;
      const cuts = overlapping.flatMap((event) => [event.start, event.end]).filter((cut) => start < cut && cut < end);
      const edges = [start, ...cuts, end];
      const parts = edges.slice(1).map((edge, index) => ({ start: edges[index], end: edge, label }));
      edit.hidden.push([original, null]);
      for (const part of parts.filter((span) => span.end - span.start > 2 * TIME_RESOLUTION_S)) {
        const isCovered = overlapsAny(events, part);
        edit[isCovered ? "hidden" : "events"].push([null, part]);
        if (!isCovered) events = sortByStart([...events, part]);
      }
    };
    const durationS = this.#base.duration_s;
    const { points = [], spans = [] } = Object.groupBy(this.hidden, ({ start, end }) =>
      start < end ? "spans" : "points",
    );
    for (const span of spans) promote(span, Math.min(span.end, durationS));
    if (events.length) return;
    for (const point of points) promote(point, Math.min(point.start + POINT_DURATION_S, durationS));
  }

  #revertLast(sourceStack, targetStack) {
    if (!sourceStack.length) return null;
    const edit = invertEdit(sourceStack.pop());
    targetStack.push(edit);
    this.#commit(edit);
    return edit;
  }

  #commit(edit) {
    this.#changes = mapLists((list) => appendSteps(this.#changes[list], edit[list]));
    this.#scheduleSave();
    this.#rebase(false);
  }

  #fetchLatest() {
    return getJson("labels", this.path, { id: this.id });
  }

  #merge(latest) {
    const { path, checked, file, notes } = latest;
    Object.assign(this, { path, checked, file, notes });
    this.#base = latest;
    return this.#rebase(true);
  }

  /**
   * Applies the unsaved changes to the base, and returns the number of conflicts. A redundant change is dropped only
   * if `isBaseCurrent`, because a save in progress may make it necessary again.
   */
  #rebase(isBaseCurrent) {
    const results = mapLists((list) => rebaseChanges(this.#base[list], this.#changes[list], list === "events"));
    for (const [list, { spans, applied, conflicts }] of Object.entries(results)) {
      const conflictSet = new Set(conflicts);
      this.#changes[list] = isBaseCurrent ? applied : this.#changes[list].filter((change) => !conflictSet.has(change));
      this[list] = reuseObjects(spans, this[list]);
    }
    this.#storeDraft();
    this.unreviewed = this.proposals.filter(
      (proposal) => !coversProposal(this.events, proposal) && !coversProposal(this.rejected, proposal),
    );
    this.addNames(this.#listOwnNames());
    const { conflicts } = results.events;
    if (conflicts.length) showToast(describeConflicts(conflicts, this.path), "warn");
    this.dispatchEvent(new Event("change"));
    return conflicts.length;
  }

  get #hasChanges() {
    return LISTS.some((list) => this.#changes[list].length);
  }

  #storeDraft() {
    storeValue(this.#draftKey, this.#hasChanges ? { id: this.id, path: this.path, changes: this.#changes } : null);
  }

  #scheduleSave() {
    clearTimeout(this.#retryTimer);
    if (this.state === "saved") this.state = "saving";
    unsavedSets.set(this.#key, this);
    this.#storeDraft();
    this.#enqueue(async () => {
      try {
        if (!this.#base) this.#merge(await this.#fetchLatest());
        while (this.#hasChanges) await this.#sendChanges();
        Object.assign(this, { state: "saved", error: null });
        unsavedSets.delete(this.#key);
      } catch (error) {
        if (error.status === 404 && !this.#base) {
          unsavedSets.delete(this.#key); // The draft stays in storage, in case the recording is restored.
          return;
        }
        if (this.error !== error.message)
          showToast(`Your labels are not saved yet, and wait in this browser. ${error.message}`, "bad");
        Object.assign(this, { state: "failed", error: error.message });
        clearTimeout(this.#retryTimer);
        this.#retryTimer = setTimeout(() => this.#scheduleSave(), RETRY_DELAY_MS);
      }
      this.dispatchEvent(new Event("change"));
    });
  }

  async #sendChanges() {
    const { events, hidden, rejected } = this;
    const sentChanges = new Set(Object.values(this.#changes).flat());
    const renamed = this.#changes.proposals.map((change) => change.to);
    const body = { version: this.#base.version, events, hidden, rejected, renamed };
    try {
      const latest = await sendJson("PUT", buildUrl("labels", this.path, { id: this.id }), body);
      this.#changes = mapLists((list) => this.#changes[list].filter((change) => !sentChanges.has(change)));
      this.#adoptNormalizedNames(events, latest.events);
      this.#merge(latest);
    } catch (error) {
      if (error.status !== 409) throw error;
      const previousKeys = String(this.#base.events.map(getKey));
      const latest = await this.#fetchLatest();
      if (latest.version === body.version) throw error; // Rebasing cannot resolve this conflict.
      const conflictCount = this.#merge(latest);
      if (!conflictCount && this.#hasChanges && previousKeys !== String(latest.events.map(getKey))) {
        showToast("The label file was changed elsewhere. Those changes and yours are both kept.");
      }
    }
  }

  /** Renames the labels that the server normalised, in the unsaved changes and the history, so that they still match. */
  #adoptNormalizedNames(sentEvents, storedEvents) {
    const storedLabels = new Map(storedEvents.map(({ start, label }) => [start.toFixed(6), label]));
    const pairs = sentEvents.map(({ start, label }) => [label, storedLabels.get(start.toFixed(6)) ?? label]);
    const renames = new Map(pairs.filter(([sent, stored]) => sent !== stored));
    if (!renames.size) return;
    this.#normalizedNames = new Map([...this.#normalizedNames, ...renames]);
    const relabel = (span) => (renames.has(span?.label) ? { ...span, label: renames.get(span.label) } : span);
    this.#changes.events = this.#changes.events.map(({ was, to }) => ({ was: was.map(relabel), to: relabel(to) }));
    for (const edit of [...this.#undoStack, ...this.#redoStack])
      edit.events = edit.events.map((step) => step.map(relabel));
  }

  #enqueue(task) {
    const result = this.#queue.then(task);
    this.#queue = result.catch(() => {});
    return result;
  }
}

const containsTime = (span, seconds) => span.start <= seconds && seconds < span.end;

/** Returns whether one of `spans` contains the midpoint of `proposal`, or has its midpoint within it. */
export const coversProposal = (spans, proposal) =>
  findOverlapping(spans, proposal.start, proposal.end).some(
    (span) => containsTime(span, getMidpoint(proposal)) || containsTime(proposal, getMidpoint(span)),
  );

function describeConflicts(conflicts, path) {
  const { label, start } = conflicts[0].to ?? conflicts[0].was.at(-1);
  const others = conflicts.length > 1 ? `, and to ${formatCount(conflicts.length - 1, "other event")},` : "";
  return `Your change to “${label}” at ${formatClock(start, 1)}${others} was not kept: that part of ${getBasename(path)} was changed elsewhere.`;
}
