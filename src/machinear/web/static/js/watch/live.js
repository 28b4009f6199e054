// A sensor's last minute of audio, as a scrolling spectrogram.

import { getLiveJson } from "../api.js";
import { computeContrast, renderLevels } from "../colours.js";
import { h, observeSize, prepareCanvas } from "../dom.js";
import { computeTicks, formatHertz } from "../format.js";

const DURATION_S = 60;
const SILENCE_LEVEL = 255; // A level counts steps below full scale.
const TICK_SPACING_PX = 26;
const TICK_MARGIN_PX = 7; // Half a label's height, so that none is cut off.

/** Returns the `canvas`, `update` to fetch and draw new columns if it is near the viewport, and their `endTime`. */
export function createLiveSpectrogram(sensor, signal) {
  const canvas = h("canvas.live", { role: "img", "aria-label": `The latest sound at ${sensor}` });
  const spectrogram = { canvas, update, endTime: null };
  let columns = [];
  let layout = {};
  let image = null;

  function draw() {
    const context = prepareCanvas(canvas);
    const { clientWidth: width, clientHeight: height } = canvas;
    context.fillStyle = "#93a1b5";
    if (!image) return context.fillText("No sound yet", 12, height / 2);
    context.drawImage(image, 0, 0, width, height);
    Object.assign(context, { fillStyle: "#dbe4f0", shadowColor: "#000", shadowBlur: 3 });
    for (const hz of computeTicks(0, layout.top_hz, height / TICK_SPACING_PX).marks) {
      const y = height * (1 - hz / layout.top_hz);
      if (y > TICK_MARGIN_PX && y < height - TICK_MARGIN_PX) context.fillText(formatHertz(hz), 6, y);
    }
    context.shadowBlur = 0;
  }

  async function update() {
    const { top, bottom } = canvas.getBoundingClientRect();
    if (bottom < -innerHeight || top > 2 * innerHeight) return;
    const block = await getLiveJson("sensors", sensor, "spectrogram", { since: columns.at(-1)?.time });
    if (!block.times.length) return;
    const { bands, step_s } = block;
    if (bands !== layout.bands || block.top_hz !== layout.top_hz) columns = [];
    layout = block;
    const levels = Uint8Array.from(atob(block.levels), (character) => character.charCodeAt(0));
    for (const [index, time] of block.times.entries()) {
      columns.push({ time, levels: levels.subarray(index * bands, (index + 1) * bands) });
    }
    const lastTime = block.times.at(-1);
    const slotCount = Math.round(DURATION_S / step_s);
    const getSlot = ({ time }) => slotCount - 1 - Math.round((lastTime - time) / step_s);
    columns = columns.filter((column) => getSlot(column) >= 0 && getSlot(column) < slotCount);
    const grid = new Uint8Array(slotCount * bands).fill(SILENCE_LEVEL);
    for (const column of columns) {
      const slot = getSlot(column);
      grid.set(column.levels, slot * bands);
      // The next slot is filled too, so that jitter in a column's time leaves no dark line.
      if (slot + 1 < slotCount) grid.set(column.levels, (slot + 1) * bands);
    }
    image = renderLevels(
      grid,
      bands,
      computeContrast(grid.subarray(getSlot(columns[0]) * bands), bands, block.db_per_step, true),
    );
    spectrogram.endTime = lastTime + step_s;
    draw();
  }

  observeSize(canvas, signal, draw);
  return spectrogram;
}
