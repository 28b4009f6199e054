// Searching ordered lists of {start, end}, and drawing them over a spectrogram.

import { NAVY } from "../colours.js";

const MIN_LABEL_WIDTH_PX = 5; // A narrower span is drawn as a plain bar.
const MIN_FRAME_WIDTH_PX = 10; // A narrower frame would hide the spectrogram.
const OVERSCAN_PX = 10; // Keeps the edge of a clipped span out of view.

/** Returns the index of the first span that ends after `seconds`. */
export function findFirstEndingAfter(spans, seconds) {
  let low = 0;
  let high = spans.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].end > seconds) high = middle;
    else low = middle + 1;
  }
  return low;
}

export function findOverlapping(spans, start, end) {
  const first = findFirstEndingAfter(spans, start);
  let stop = first;
  while (stop < spans.length && spans[stop].start < end) stop++;
  return spans.slice(first, stop);
}

export const getMidpoint = (span) => (span.start + span.end) / 2;
export const sortByStart = (spans) => spans.toSorted((a, b) => a.start - b.start);
export const listAbbreviations = (label) => [
  label,
  `${label.slice(0, 6)}…`,
  `${label.slice(0, 3)}…`,
  label.slice(0, 1),
];

/** Draws a span's frame on the spectrogram, and in the lane the first of `text` that fits. A `tentative` one is dashed. */
export function drawSpan(context, box, [startX, endX], { colour, text, tentative, selected, framed = true }) {
  const { lane } = box;
  const left = Math.max(startX, -OVERSCAN_PX);
  const right = Math.min(endX, box.x + box.width + OVERSCAN_PX);
  const width = Math.max(1, right - left);
  if (width < MIN_LABEL_WIDTH_PX && !selected) {
    context.fillStyle = tentative ? `${colour}77` : colour;
    context.fillRect(left, lane.y, width, lane.height);
    return;
  }
  Object.assign(context, { strokeStyle: selected ? "#fff" : colour, lineWidth: selected ? 2 : 1.25 });
  context.setLineDash(tentative ? [4, 3] : []);
  if (selected || (framed && width > MIN_FRAME_WIDTH_PX)) {
    const restingAlpha = tentative ? "0c" : "1a";
    context.fillStyle = colour + (selected ? "2e" : restingAlpha);
    context.fillRect(left, box.y, width, box.height);
    context.strokeRect(left + 0.5, box.y + 1, width - 1, box.height - 2);
  }
  context.beginPath();
  context.roundRect(left + 0.5, lane.y, width - 1, lane.height, 4);
  context.fillStyle = tentative ? `${colour}26` : colour;
  context.fill();
  if (tentative || selected) context.stroke();
  context.setLineDash([]);
  if (selected) {
    context.fillStyle = "#fff";
    for (const x of [left, right]) context.fillRect(x - 2.5, box.y + box.height / 2 - 14, 5, 28);
  }
  const textX = Math.max(left, box.x) + 5;
  const fittingText = text.find((candidate) => textX + context.measureText(candidate).width < right - 3);
  context.fillStyle = tentative ? "#e8eef7" : NAVY;
  if (fittingText) context.fillText(fittingText, textX, lane.y + lane.height / 2 + 0.5);
}

/** Draws spans as a thin strip along the overview, at most one in each pixel. */
export function drawStrip(context, y, getX, spans, getColour) {
  let drawnUntilX = -Infinity;
  for (const span of spans) {
    if (getX(span.end) < drawnUntilX + 0.5) continue;
    context.fillStyle = getColour(span);
    context.fillRect(getX(span.start), y, Math.max(1, getX(span.end) - getX(span.start)), 5);
    drawnUntilX = Math.max(getX(span.end), getX(span.start) + 0.5);
  }
}
