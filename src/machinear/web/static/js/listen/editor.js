// Drawing, moving, naming and reviewing events on the spectrogram.
// A span is an event {start, end, label}, a proposal (which also has a `score`) or a rejection (which has no label).

import { getLabelColour, GOOD } from "../colours.js";
import { showToast } from "../dom.js";
import { clamp, formatPercent } from "../format.js";
import { coversProposal } from "./annotations.js";
import { getKey, TIME_RESOLUTION_S } from "./changes.js";
import {
  drawSpan,
  drawStrip,
  findFirstEndingAfter,
  findOverlapping,
  getMidpoint,
  listAbbreviations,
  sortByStart,
} from "./spans.js";

const MIN_EVENT_S = 0.001; // Times are shown to a millisecond.
const DEFAULT_NAME = "event";
const isProposal = (span) => "score" in span;
const isRejection = (span) => !("label" in span);
const createInsertion = (span) => [null, span];
const createRejection = ({ start, end }) => [null, { start, end }];

/** `selected` is a span or null, and `name` is the label of new events. */
export class Editor extends EventTarget {
  #draggedSpan = null;
  #markedAtS = null;

  constructor(viewer, annotations) {
    super();
    Object.assign(this, { viewer, annotations, selected: null, name: annotations.names[0] ?? DEFAULT_NAME });
    viewer.layer = this;
    annotations.addEventListener("change", () => this.#restoreSelection(), { signal: viewer.signal });
  }

  get isProposalSelected() {
    return Boolean(this.selected && isProposal(this.selected));
  }

  get isRejectionSelected() {
    return Boolean(this.selected && isRejection(this.selected));
  }

  /** The rejections that no event has replaced. */
  get rejections() {
    return this.annotations.rejected.filter((span) => !coversProposal(this.annotations.events, span));
  }

  /** The unreviewed proposals, the least certain first. */
  get queue() {
    return this.annotations.unreviewed.toSorted((a, b) => a.score - b.score);
  }

  getColour(label) {
    return getLabelColour(this.annotations.names.indexOf(label));
  }

  select(span) {
    this.selected = span;
    this.viewer.draw();
    this.dispatchEvent(new Event("change"));
  }

  /** Selects a span, brings it into view and plays it. */
  focusSpan(span) {
    this.select(span ?? null);
    if (!span) return;
    this.viewer.reveal(span);
    this.playSelected();
  }

  playSelected() {
    if (this.selected) this.viewer.play(this.selected.start, Math.min(this.selected.end, this.viewer.info.duration_s));
  }

  selectNextProposal() {
    this.#focusNext(this.queue);
  }

  selectNextRejection() {
    this.#focusNext(this.rejections);
  }

  /** Selects the next event or proposal in time, or the previous one if `direction` is negative. */
  selectAdjacent(direction) {
    const spans = sortByStart([...this.annotations.events, ...this.annotations.unreviewed]);
    const originS = this.selected?.start ?? this.viewer.player.position - TIME_RESOLUTION_S;
    const span =
      direction > 0 ? spans.find(({ start }) => start > originS) : spans.findLast(({ start }) => start < originS);
    if (span) this.focusSpan(span);
  }

  /** Removes the selected rejection, and selects the proposal that it covered. */
  removeRejection() {
    if (!this.isRejectionSelected) return;
    const rejection = this.selected;
    this.annotations.edit({ rejected: [[rejection, null]] });
    this.select(findOverlapping(this.annotations.unreviewed, rejection.start, rejection.end)[0] ?? null);
  }

  /** Makes `name` the label of the selected span and of new events. */
  applyName(name) {
    this.name = this.annotations.resolveName(name);
    this.annotations.addNames([this.name]);
    if (this.isProposalSelected) this.accept(this.name);
    else if (this.selected && this.selected.label !== this.name) this.updateSelected({ label: this.name });
    else this.select(this.selected);
  }

  renameAll(oldLabel, label) {
    const listSteps = (spans) =>
      spans.filter((span) => span.label === oldLabel).map((span) => [span, { ...span, label }]);
    this.annotations.addNames([label], oldLabel);
    if (this.name === oldLabel) this.name = label;
    if (this.selected?.label === oldLabel) this.selected = { ...this.selected, label };
    this.annotations.edit({
      events: listSteps(this.annotations.events),
      proposals: listSteps(this.annotations.proposals),
    });
  }

  /** Applies `changes` to the selected span, and returns the resulting event. It is clipped at its neighbours. */
  updateSelected(changes) {
    const previous = this.selected;
    const requested = { label: this.name, ...previous, ...changes };
    // The overlap with the previous position determines the gap, however far one edge has moved.
    const overlap = { start: Math.max(previous.start, requested.start), end: Math.min(previous.end, requested.end) };
    const event = this.#fitIntoGap(requested, previous, getMidpoint(overlap.start < overlap.end ? overlap : requested));
    if (!event) return showToast("An event must end after it starts, and cannot lie within another.", "warn");
    this.selected = event;
    if (isRejection(previous)) {
      this.annotations.edit({ events: [createInsertion(event)], rejected: [[previous, null]] });
    } else if (isProposal(previous)) {
      this.annotations.edit({
        events: [createInsertion(event)],
        rejected: coversProposal([event], previous) ? [] : [createRejection(previous)],
      });
    } else {
      this.annotations.edit({ events: [[previous, event]] });
    }
    return event;
  }

  accept(label = this.selected?.label) {
    if (this.isProposalSelected) this.#reviewSelected(() => this.updateSelected({ label }));
  }

  acceptAll(proposals) {
    const events = proposals.map((proposal) => this.#fitIntoGap(proposal, proposal));
    this.annotations.edit({ events: events.filter(Boolean).map(createInsertion) });
  }

  /** Rejects the selected proposal, or deletes the selected event and rejects any proposal under it. */
  remove() {
    const span = this.selected;
    if (this.isProposalSelected) {
      this.#reviewSelected(() => this.annotations.edit({ rejected: [createRejection(span)] }));
    } else if (span && !isRejection(span)) {
      const proposals = findOverlapping(this.annotations.proposals, getMidpoint(span), getMidpoint(span) + 1e-9);
      this.annotations.edit({ events: [[span, null]], rejected: proposals.map(createRejection) });
    }
  }

  /** The first call marks an event's start at the cursor, and the second its end. It works during playback. */
  markEdge() {
    const startS = this.#markedAtS;
    const { position } = this.viewer.player;
    this.#markedAtS = startS === null ? position : null;
    if (startS !== null) this.#createEvent(startS, position);
    this.viewer.draw();
  }

  nudge(pixels) {
    if (!this.selected || this.isRejectionSelected) return;
    this.updateSelected(this.#shiftWithinGap(this.selected, (pixels * this.viewer.duration) / this.viewer.box.width));
  }

  cancel() {
    this.#markedAtS = null;
    this.select(null);
  }

  /** Brings the first span that `edit` changed into view. */
  revealEdit(edit) {
    const span = edit && Object.values(edit).flat()[0]?.findLast(Boolean);
    if (span && (span.end < this.viewer.start || span.start > this.viewer.end)) this.viewer.reveal(span);
  }

  /** Selects the current object that equals the selected span, or nothing if there is none. */
  #restoreSelection() {
    const { selected, annotations } = this;
    this.name = annotations.resolveName(this.name);
    if (!selected) return this.select(null);
    const keys = [selected, { ...selected, label: annotations.resolveName(selected.label) }].map(getKey);
    return this.select(
      this.#findSpans(selected.start, selected.end).find((span) => keys.includes(getKey(span))) ?? null,
    );
  }

  #focusNext(spans) {
    this.focusSpan(spans[(spans.indexOf(this.selected) + 1) % spans.length]);
  }

  /** Runs `review`, and then focuses the proposal that takes the reviewed one's position in the queue. */
  #reviewSelected(review) {
    const index = this.queue.indexOf(this.selected);
    review();
    this.focusSpan(this.queue[index] ?? this.queue[0]);
  }

  #findSpans(start, end) {
    const { events, unreviewed, rejected } = this.annotations;
    const rejections = findOverlapping(rejected, start, end).filter((span) => !coversProposal(events, span));
    return [...findOverlapping(events, start, end), ...findOverlapping(unreviewed, start, end), ...rejections];
  }

  /** Returns [start, end] of the gap between events around `seconds`, disregarding the event `ignored`. */
  #findGap(seconds, ignored) {
    const { events } = this.annotations;
    const index = findFirstEndingAfter(events, seconds);
    const previous = ignored && events[index - 1] === ignored ? events[index - 2] : events[index - 1];
    const next = ignored && events[index] === ignored ? events[index + 1] : events[index];
    return [previous?.end ?? 0, next?.start ?? this.viewer.info.duration_s];
  }

  /** Returns an event that is clipped to the gap around `anchorS`, or null if it does not fit. */
  #fitIntoGap(span, ignored, anchorS = getMidpoint(span)) {
    const [gapStart, gapEnd] = this.#findGap(anchorS, ignored);
    const start = +Math.max(span.start, gapStart).toFixed(6);
    const end = +Math.min(span.end, gapEnd).toFixed(6);
    return end - start >= MIN_EVENT_S && anchorS <= gapEnd ? { start, end, label: span.label } : null;
  }

  #shiftWithinGap(span, offsetS) {
    const [gapStart, gapEnd] = this.#findGap(getMidpoint(span), span);
    const start = clamp(span.start + offsetS, gapStart, gapEnd - (span.end - span.start));
    return { start, end: start + span.end - span.start };
  }

  #createEvent(anchorS, otherS) {
    const span = { start: Math.min(anchorS, otherS), end: Math.max(anchorS, otherS), label: this.name };
    const event = this.#fitIntoGap(span, null, anchorS);
    if (!event) return showToast("There is no room for an event there. Events cannot overlap.", "warn");
    this.selected = null; // Otherwise choosing the next event's name would rename this one.
    return this.annotations.edit({ events: [createInsertion(event)] });
  }

  /** Returns the `span` under the pointer, and any `edge` of it. Only a selected span's edges are hit from outside. */
  #hitTest({ seconds, x, tolerancePx }) {
    const { viewer, selected } = this;
    const findEdge = (span) => {
      const radiusPx = Math.min(tolerancePx, (viewer.getX(span.end) - viewer.getX(span.start)) / 3 + 1);
      return ["start", "end"].find((edge) => Math.abs(viewer.getX(span[edge]) - x) <= radiusPx);
    };
    const span = selected && findEdge(selected) ? selected : this.#findSpans(seconds, seconds + 1e-9)[0];
    return span && { span, edge: findEdge(span) };
  }

  getCursor(pointer) {
    const hit = this.#hitTest(pointer);
    if (!hit || isRejection(hit.span)) return "crosshair";
    return hit.edge ? "ew-resize" : "move";
  }

  createDragHandler(origin) {
    const hit = this.#hitTest(origin);
    // A rejection can be clicked, but a drag across it draws a new event.
    const { span, edge } = hit && !isRejection(hit.span) ? hit : {};
    const [gapStart, gapEnd] = this.#findGap(span ? getMidpoint(span) : origin.seconds, span);
    const computeExtent = (seconds) => {
      if (span && !edge) return this.#shiftWithinGap(span, seconds - origin.seconds);
      const fixedS = span ? span[edge === "start" ? "end" : "start"] : origin.seconds;
      const movingS = clamp(seconds, gapStart, gapEnd);
      return { start: Math.min(fixedS, movingS), end: Math.max(fixedS, movingS) };
    };
    const setDraggedSpan = (draggedSpan) => {
      this.#draggedSpan = draggedSpan;
      this.viewer.draw();
    };
    return {
      onCancel: () => setDraggedSpan(null),
      onClick: () => this.select(hit?.span ?? null),
      onMove: ({ seconds }) =>
        setDraggedSpan({ ...computeExtent(seconds), label: span?.label ?? this.name, original: span }),
      onDrop: () => {
        const { start, end } = this.#draggedSpan;
        setDraggedSpan(null);
        if (!span) return start < origin.seconds ? this.#createEvent(end, start) : this.#createEvent(start, end);
        this.selected = span;
        return this.updateSelected({ start, end });
      },
    };
  }

  draw(context, box) {
    const { viewer } = this;
    const getEdges = (span) => [viewer.getX(span.start), viewer.getX(span.end)];
    context.fillStyle = GOOD;
    for (const [left, right] of findOverlapping(this.annotations.checked, viewer.start, viewer.end).map(getEdges)) {
      context.fillRect(left, box.y + box.height + 1, right - left, 3);
    }
    const markEdges = [this.#markedAtS, viewer.player.position];
    const marked =
      this.#markedAtS === null
        ? null
        : { start: Math.min(...markEdges), end: Math.max(...markEdges), label: this.name };
    const active = this.#draggedSpan ?? marked ?? this.selected;
    const inactive = this.#findSpans(viewer.start, viewer.end).filter(
      (span) => span !== active && span !== this.#draggedSpan?.original,
    );
    for (const span of active ? [...inactive, active] : inactive) {
      const names = isRejection(span) ? ["rejected", "×"] : listAbbreviations(span.label);
      drawSpan(context, box, getEdges(span), {
        colour: this.getColour(span.label),
        text: isProposal(span) ? [`${span.label} ${formatPercent(span.score)}`, ...names] : names,
        tentative: isProposal(span) || isRejection(span),
        framed: !isRejection(span),
        selected: span === active,
      });
    }
  }

  drawOverview(context, box, getX) {
    const y = box.y + box.height - 5;
    drawStrip(context, y, getX, this.annotations.unreviewed, (span) => `${this.getColour(span.label)}77`);
    drawStrip(context, y, getX, this.annotations.events, (span) => this.getColour(span.label));
  }
}
